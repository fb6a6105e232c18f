-- The life cycle of a job: add it, move it to the active list, read it and complete it.
local call, prefix = redis.call, KEYS[1]
local function convert_to_map(fields)
  local map = {}
  for index = 1, #fields, 2 do map[fields[index]] = fields[index + 1] end
  return map
end
local options = cjson.decode(ARGV[2])
local id = call('INCR', prefix .. ':id')
call('HSET', prefix .. ':' .. id, 'data', ARGV[1], 'options', cjson.encode(options), 'attempts', 0)
call('LPUSH', prefix .. ':wait', id)
local active_id = call('RPOPLPUSH', prefix .. ':wait', prefix .. ':active')
local job = convert_to_map(call('HGETALL', prefix .. ':' .. active_id))
if tonumber(job.attempts) < options.attempts then call('HINCRBY', prefix .. ':' .. active_id, 'attempts', 1) end
call('LREM', prefix .. ':active', -1, active_id)
call('DEL', prefix .. ':' .. active_id)
return {active_id, job.data}
