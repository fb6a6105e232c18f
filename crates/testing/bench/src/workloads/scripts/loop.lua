-- A loop of arithmetic on local variables.
local sum = 0
for index = 1, tonumber(ARGV[1]) do
  if index % 3 == 0 then sum = sum + index * 2 else sum = sum - 1 end
end
return sum
