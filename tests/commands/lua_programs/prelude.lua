-- Each program follows this prelude, and records results that must equal those of Redis.
math.randomseed(1)
local lines = {}
local function describe(...)
  local parts = {...}
  for index = 1, select('#', ...) do
    local value, kind = parts[index], type(parts[index])
    if kind == 'number' then parts[index] = value ~= value and 'nan' or string.format('%.17g', value)
    elseif kind == 'string' then parts[index] = string.format('%q', value)
    elseif kind == 'boolean' then parts[index] = tostring(value)
    else parts[index] = kind end
  end
  return table.concat(parts, ' ')
end
local function record(...) lines[#lines + 1] = describe(...) end
local function record_call(callee, ...) record(describe(...), pcall(callee, ...)) end
local function choose(items) return items[math.random(#items)] end
local function generate_text(pieces, max_count)
  local text = ''
  for _ = 1, math.random(0, max_count) do text = text .. choose(pieces) end
  return text
end
