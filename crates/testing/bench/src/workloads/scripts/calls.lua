-- Recursion, closures and methods.
local function compute_fibonacci(index)
  if index < 2 then return index end
  return compute_fibonacci(index - 1) + compute_fibonacci(index - 2)
end
local function create_adder(step)
  return function(number) return number + step end
end
local Counter = {}
Counter.__index = Counter
function Counter:add(step) self.total = self.total + step end
local counter = setmetatable({total = 0}, Counter)
for index = 1, tonumber(ARGV[1]) do counter:add(create_adder(index)(1)) end
return counter.total + compute_fibonacci(12)
