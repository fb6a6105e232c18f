-- Conversions between numbers and text.
local special_numbers = {0, -1 / math.huge, 0.5, 1.5, 2.5, 0.125, 1e-4, 0.00009999999999999999, 0.99999999999999994,
  99999999999999.5, 9999999999999.95, 1e14, 1e15, 2^53, 5e-324, 1e308, math.huge}
local function generate_number()
  local number = choose({choose(special_numbers), math.random(9999) / 8, math.random() * 10 ^ math.random(-7, 17)})
  return choose({number, number, -number})
end
for _ = 1, 4000 do
  local number = generate_number()
  record(tostring(number), number .. '', table.concat({number}), tonumber(tostring(number)), pcall(cjson.encode, number))
  local conversion = '%' .. choose({'', '', '', '-', '0', '00', '+', '-0'}) .. choose({'', '', '3', '12', '100'}) ..
    choose({'', '', '.', '.0', '.2', '.' .. math.random(20)})
  record_call(string.format, '<' .. conversion .. choose({'f', 'g', 'e', 's'}) .. '>%%', number)
  -- C leaves the conversion of other numbers to integers undefined.
  local argument = choose({math.abs(number) % 2^53, math.random(-99, 99), '12', 'text', 'a\0b', ('x'):rep(120), true})
  if argument == argument and (tonumber(argument) or 0) >= 0 then
    record_call(string.format, conversion .. choose({'d', 'i', 'x', 'X', 's', 'y', '', 's%s'}), argument)
  end
  record_call(string.format, conversion .. 'd', math.random(-999, 999) / 2)
  local text = generate_text({'0', '1', '9', '123456789', '.', '-', '+', 'e', 'E', ' ', 'x', '\0'}, 5)
  record(text, tonumber(text), pcall(function() return text + 0 end))
end
