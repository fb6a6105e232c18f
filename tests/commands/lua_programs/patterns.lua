-- Valid and invalid patterns.
local subject_pieces = {'a', 'a', 'b', 'B', '1', '23', ' ', '\v', '(', ')', '-', ']', '^', '$', '%', '\0', '\200'}
local pattern_pieces = {'a', 'b', '.', '.-', '.*', '%a', '%d+', '%s*', '%W', '%p', '%c', '%u', '%L', '%x', '%z', '%%', '%.',
  '*', '+', '-', '?', '^', '$', '(', ')', '()', '(.)', '(%w+)', '(.-)', '[', ']', '[ab]', '[^a]', '[a-c%d]', '[^%s]', '[]-]',
  '[(-%%]', '%b()', '%b', '%f[%w]', '%f', '%1', '%2', '%0', '%', '\0'}
local replacements = {'', 'x', '%0', '<%1>', '%2', '%%', '%', 7, {a = 'A', b = false, [1] = 1.5, B = {}},
  setmetatable({}, {__index = function(_, key) return key .. key end}),
  function() end, function(...) return (describe(...):gsub('%w', string.upper)) end, true}
local function collect_matches(subject, pattern)
  local matches = {}
  for first, second in subject:gmatch(pattern) do matches[#matches + 1] = describe(first, second) end
  return unpack(matches)
end
for _ = 1, 4000 do
  local subject, pattern = generate_text(subject_pieces, 10), generate_text(pattern_pieces, 5)
  record_call(string.find, subject, pattern, math.random(-6, 6), math.random(8) == 1)
  record_call(string.match, subject, pattern)
  record_call(collect_matches, subject, pattern)
  record_call(string.gsub, subject, pattern, choose(replacements), choose({0, 1, 99, 99, 99}))
end
record_call(string.match, ('a'):rep(40), ('(a)'):rep(32))
record_call(string.match, ('a'):rep(40), ('(a)'):rep(33))
record_call(string.find, ('ab'):rep(500) .. 'c', 'abc', 1, true)
record_call(string.gsub, 12.5, 2, 3)
