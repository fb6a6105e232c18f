-- Splitting, searching and replacing.
local line = '  2027-01-08 12:30:45 GET /api/items?id=42&sort=name&page=7 status=200 agent=curl  '
local total = 0
for _ = 1, tonumber(ARGV[1]) do
  local trimmed = line:match('^%s*(.-)%s*$')
  local year, month, day = trimmed:match('(%d+)-(%d+)-(%d+)')
  total = total + tonumber(year) + tonumber(month) + tonumber(day) + trimmed:find('status', 1, true)
  for name, value in trimmed:gmatch('([%w_]+)=([^&%s]+)') do total = total + #name + #value end
  total = total + #trimmed:gsub('%s+', '_') + #trimmed:gsub('%d+', function(digits) return #digits end)
end
return total
