-- Sorting numbers, strings and records.
local scores, names, players, state = {}, {}, {}, tonumber(ARGV[2]) + 1
for index = 1, tonumber(ARGV[1]) do
  state = state * 16807 % 2147483647
  scores[index] = state
  names[index] = 'player' .. state % 1000
  players[index] = {name = names[index], score = state}
end
table.sort(scores)
table.sort(names)
table.sort(players, function(left, right) return left.score > right.score end)
return {scores[1], names[1], players[1].name}
