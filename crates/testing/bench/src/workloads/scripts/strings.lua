-- Concatenation, formatting and conversions.
local lines, total_length = {}, 0
for index = 1, tonumber(ARGV[1]) do
  local key = 'user:' .. index .. ':score'
  local line = string.format('%s=%d (%.2f%%)', key:upper(), index * 37, index / 7)
  total_length = total_length + #line:sub(3, -3) + #tostring(index / 4)
  lines[#lines + 1] = line
end
return #table.concat(lines, '\n') + total_length
