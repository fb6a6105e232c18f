-- Every operator and inlined function, with each kind of operand in a register and as a constant.
local operands = {'0', '3', '-2.5', '1e308', '"7"', '" 0x10 "', '"a"', '"a\\0b"', 'nil', 'true', 'false', '{}', 'object', 'other'}
local header = [[
  local metatable = {__index = function(_, key) return key end, __call = function(_, ...) return select('#', ...) end}
  for name in ('add sub mul div mod pow unm concat eq lt'):gmatch('%a+') do
    metatable['__' .. name] = function(left, right) return name .. type(left) .. type(right) end
  end
  local object, other = setmetatable({}, metatable), setmetatable({}, metatable)
]]
local function record_source(source) record(source, pcall(assert(loadstring(header .. source, '=chunk')))) end
local templates = {'-L', 'not L', '#L', '(L)[R]', '(L)(R)', '(L):len()', 'L .. R .. L', 'L and R', 'L or R',
  'not (L < R) and 1 or 2', '(function() local t = {} t[L] = R return next(t) end)()',
  '(function() for i = L, 4, R do return i end end)()', '(function() for k in L, R do return k end end)()'}
for operator in ('+ - * / % ^ .. == ~= < <= > >='):gmatch('%S+') do templates[#templates + 1] = 'L ' .. operator .. ' R' end
for _ = 1, 1500 do
  local left, right = choose(operands), choose(operands)
  local names = {L = choose({left, 'left'}), R = choose({right, 'right'})}
  local expression = choose(templates):gsub('[LR]', function(side) return ' ' .. names[side] .. ' ' end)
  record_source(('local left, right = %s, %s\nreturn %s'):format(left, right, expression))
end

local arguments = {'0', '-0.5', '1', '2', '-1', '-3', '2.5', '65', '256', '2^31', '2^32 + 1', '"2"', '"hello"', '""', 'nil', 'false'}
local functions = {}
for name in ([[type tonumber tostring math.abs math.ceil math.floor math.max math.min math.sqrt bit.band bit.bor bit.bxor
  bit.lshift bit.rshift string.byte string.char string.len string.sub string.upper string.lower]]):gmatch('%S+') do
  functions[#functions + 1] = name
end
local uses = {'return C', 'return (C)', 'local a, b = C return a, b', 'C return 1', 'return #{C}', 'return select("#", C)'}
for _ = 1, 1500 do
  local list = {}
  for index = 1, choose({0, 1, 1, 2, 2, 3}) do list[index] = choose(arguments) end
  record_source((choose(uses):gsub('C', choose(functions) .. '(' .. table.concat(list, ', ') .. ')')))
end
