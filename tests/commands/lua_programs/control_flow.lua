-- Calls, closures, coroutines, loops, and the positions in error messages.
local function count_down(count, ...) if count == 0 then return ... end return count_down(count - 1, count, ...) end
local function add_up(count, sum) if count == 0 then return sum end return add_up(count - 1, sum + count) end
local function get_legacy_arguments(first, ...) return first, arg.n, arg[1] end
local function get_parameters(first, second, third) local unset return first, second, third, unset end
record(count_down(300))
record(add_up(100000, 0), get_legacy_arguments(1, 2, 3))
record(get_parameters(1)) record(get_parameters(1, 2, 3, 4, 5)) record(get_parameters(count_down(2)))
record(select('#', table.insert({}, 1)), (table.insert({}, 1)), select('#', table.remove({})))
record_call(function(...) local first, second = ... return first, second, #{...}, ... end, 1, nil, 3)
record_call(setmetatable({}, {__call = function(_, ...) return count_down(2, ...) end}), 'x')
record_call(function() local function recurse() return 1 + recurse() end return recurse() end)

local getters = {}
for index = 1, 3 do
  local total = index
  getters[index] = function() return (function() total = total + index return total end)() end
end
local index = 0
repeat
  local copy = index
  getters[#getters + 1] = function() return copy end
  index = index + 1
until copy >= 2
for _, get in ipairs(getters) do record(get(), get()) end
for step = -1.5, 1.5, 0.75 do
  for value = 1, -1, step do record(step, value) if step == 0 then break end end
end

local generate = coroutine.wrap(function(...)
  local function yield_twice(value) return coroutine.yield(coroutine.yield(value, 1)) end
  record(...) record(yield_twice('a'))
  for key, value in ipairs({'x', 'y'}) do record(coroutine.yield(key, value)) end
  return 'end'
end)
for turn = 1, 5 do record(generate(turn, turn)) end
for value in coroutine.wrap(function() for value = 1, 3 do coroutine.yield(value) end end) do record(value) end
record(coroutine.resume(coroutine.create(function() for _ in coroutine.yield do end end)))
record(coroutine.resume(coroutine.create(function() table.sort({1, 2}, coroutine.yield) end)))
record(coroutine.resume(coroutine.create(function() return ('a'):gsub('a', coroutine.yield) end)))

local function raise(level) error('level ' .. level, level) end
for level = 0, 2 do
  record_call(function()
    raise(level)
  end)
  record_call(function() return raise(level) end)
end
record_call(function() local record = {} record.inner.field = 1 end)
record_call(function() getters:missing() end)
record_call(function() return math.floor(getters) end)
record_call(function() for _ in next, {}, 'absent' do end end)
record_call(function() local cycle = {} return setmetatable(cycle, {__index = cycle}).field end)
local derived = {name = 'base'}
for _ = 1, 8 do derived = setmetatable({}, {__index = derived}) record(derived.name, derived[1]) end
local metatable = {}
local object = setmetatable({}, metatable)
object.first, object.second = 1, 2
metatable.__newindex = function(_, key) record('assigned', key) end
object.first, object.third = nil, 3
object.first = 4

-- A function with more than 256 constants, long jumps, and a constructor whose batch number needs a second word.
local statements = {}
for number = 1, 5000 do statements[number] = ('t.k%d = #("v%d") + %d.5'):format(number, number, number) end
local body = table.concat(statements, '\n')
local long_function = loadstring('local t, n = {}, 0 while n < 2 do n = n + 1 if ... then ' .. body ..
  ' end end return t.k5000, n == 2, ("x"):upper()')
record_call(long_function, true) record_call(long_function, false)
record_call(loadstring('local t = {' .. ('true,'):rep(26000) .. '...} return #t, t[26001]'), 'last')
