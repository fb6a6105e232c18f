-- Building, grouping and traversing tables.
local regions = {'north', 'south', 'east', 'west', 'center'}
local orders, totals, sum = {}, {}, 0
for index = 1, tonumber(ARGV[1]) do
  table.insert(orders, {id = index, region = regions[index % 5 + 1], amount = index * 3, items = {index, 2}})
end
for _, order in ipairs(orders) do
  totals[order.region] = (totals[order.region] or 0) + order.amount
  for _, value in pairs(order) do
    if type(value) == 'number' then sum = sum + value end
  end
end
while #orders > 0 do sum = sum + table.remove(orders).items[2] end
return {sum, totals.north}
