-- The order of `pairs`, the length of tables with holes, and the order of equal items after sorting.
local keys = {true, false, 0, -1, 0.5, 2^31, 2^53}
for index = 1, 20 do keys[#keys + 1] = 'key' .. index end
local function record_table(subject)
  local entries = {}
  for key, value in pairs(subject) do entries[#entries + 1] = tostring(key) .. '=' .. tostring(value) end
  for key, value in ipairs(subject) do entries[#entries + 1] = key end
  record(#subject, table.concat(entries, ' '))
end
local operations = {
  function(subject, value) subject[choose(keys)] = value end,
  function(subject, value) subject['key' .. math.random(20)] = value end,
  function(subject, value) subject[math.random(40)] = value end,
  function(subject, value) subject[#subject + 1] = value end,
  function(subject, value) table.insert(subject, value) end,
  function(subject) table.remove(subject) end,
  function(subject) subject[math.random(20)] = nil end,
}
for _ = 1, 400 do
  local subject = choose({{}, {}, {1, 2, 3}, {nil, 2, nil}, {key1 = 1, key2 = 2, key3 = 3}, {1, key1 = 1}})
  local selected = {choose(operations), choose(operations), choose(operations)}
  for value = 1, math.random(60) do selected[math.random(math.random(3))](subject, value) end
  record_table(subject)
  local pair_count = 0
  for outer in pairs(subject) do
    for _ in next, subject, outer do pair_count = pair_count + 1 end
    subject[outer] = nil
  end
  record(pair_count, next(subject))
end

local items = {1, 2, 3, 1.5, -4, 0, -1 / math.huge, 0 / 0, 'a', 'b', 'ab', '', 'a\0', '\200'}
local comparators = {
  function(left, right) return left % 5 < right % 5 end,
  function(left, right) return left % 5 <= right % 5 end,
  function() return math.random(3) == 1 end,
  rawequal,
}
for _ = 1, 300 do
  local numbers, values, range = {}, {}, choose({{1, 6}, {1, 7}, {1, 8}, {9, 14}, {5, 9}})
  for index = 1, math.random(0, 30) do numbers[index], values[index] = math.random(99), items[math.random(unpack(range))] end
  record(pcall(table.sort, numbers, choose(comparators))) record(unpack(numbers))
  record(pcall(table.sort, values)) record(unpack(values))
  record_call(table.concat, choose({numbers, {'a', 1e100, true}}), choose({'', ', ', 1}), choose({1, 2, '0'}), choose({2, 3, 40}))
end

-- Live values survive collections of a small heap and of a large one, also if only a comparator refers to them.
local live, weak = {}, setmetatable({}, {__mode = 'v'})
for index = 1, 40000 do
  local text = 'text' .. index
  live[index % 15000 + 1] = {text, function() return text end}
  weak[index % 7] = {}
end
local total_length = 0
for _, entry in pairs(live) do total_length = total_length + #entry[1] + #entry[2]() end
local records = {}
for index = 1, 8 do records[index] = {index % 3} end
record(total_length, pcall(table.sort, records, function(left, right)
  for index = 1, 8 do records[index] = {index} end
  collectgarbage()
  return left[1] < right[1]
end))
record(next(weak))
