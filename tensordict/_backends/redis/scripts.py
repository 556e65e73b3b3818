"""The Lua scripts that make each call on a store one atomic step.

Each takes the `FIXED_KEYS` and then the other keys that it touches, a JSON plan as its first
argument, and data as the others. The plan refers to keys and arguments by their numbers. Numbers
that go into a command are strings, since Redis 7.2 passes on 100000000 as `1e+8`.
"""

MANIFEST = "__layout__"
PREPARED = "__prepared__"
BOOKKEEPING = ("__lease__", "__writers__")
# Every store has `__device__`, whoever wrote it, so that key tells whether there is one.
FIXED_KEYS = ("__version__", "__device__", *BOOKKEEPING, PREPARED)

_PLAN = """
local plan = cjson.decode(ARGV[1])
local call = redis.call
"""

_LAYOUT = """
local function layout()
  if call('EXISTS', KEYS[2]) == 0 then return 'absent' end
  return call('HGET', KEYS[1], 'layout') or 'foreign'
end
"""

_DATA = """
local function version(name) return call('HGET', KEYS[1], 'd:' .. name) or '0' end
local function wrong_size()
  for _, pair in ipairs(plan.sizes) do
    local size = call('STRLEN', KEYS[pair[1]])
    if size ~= pair[2] then return {'size', pair[1], size} end
  end
end
"""

# A script, and not MULTI, which a server at `maxmemory` refuses even for reads.
LOOK = f"""{_PLAN}{_LAYOUT}
local replies = {{layout()}}
for i, step in ipairs(plan.steps) do
  replies[i + 1] = call(step[1], KEYS[step[2]], unpack(step, 3))
end
return replies
"""

READ = (
    _PLAN
    + _LAYOUT
    + _DATA
    + """
if layout() ~= plan.layout then return {'conflict'} end
local wrong = wrong_size()
if wrong then return wrong end
local versions, results, lists = {}, {}, {}
for i, name in ipairs(plan.names) do versions[i] = version(name) end
for i, step in ipairs(plan.steps) do
  local key, runs, parts = KEYS[step[1]], lists[step[2]] or cjson.decode(ARGV[step[2]]), {}
  lists[step[2]] = runs
  for j = 1, #runs / 2 do parts[j] = call('GETRANGE', key, runs[2 * j - 1], runs[2 * j]) end
  results[i] = table.concat(parts)
end
return {'ok', versions, results}
"""
)

# Redis does not roll back, so all is checked before the first write. The sequence number makes
# a call that is sent twice take effect once. At `maxmemory` a script may go on writing once it has
# begun with a removal, so one that frees memory begins with one that does nothing.
_CHECKS = (
    _PLAN
    + _LAYOUT
    + _DATA
    + """
if tonumber(call('HGET', KEYS[4], plan.writer) or 0) >= tonumber(plan.sequence) then
  return {'ok'}
end
if (call('GET', KEYS[3]) or plan.writer) ~= plan.writer then return {'conflict'} end
local prepared = call('LINDEX', KEYS[5], 0)
if prepared and prepared ~= plan.step then return {'conflict'} end
if plan.layout ~= '*' and layout() ~= plan.layout then return {'conflict'} end
for name, seen in pairs(plan.seen) do
  if version(name) ~= seen then return {'conflict'} end
end
for _, key in ipairs(plan.uploads) do
  if call('PTTL', KEYS[key]) < 0 then return {'upload'} end
end
local wrong = wrong_size()
if wrong then return wrong end
if plan.frees then call('HDEL', KEYS[4], '') end
"""
)

CHECK = _CHECKS + "return {'ok'}"

# Keeps a call of WRITE, so that anyone can finish a step on several shards whose writer has died.
PREPARE = (
    _CHECKS
    + """
if not prepared then
  call('RPUSH', KEYS[5], plan.step, cjson.encode(KEYS))
  for _, argument in ipairs(ARGV) do call('RPUSH', KEYS[5], argument) end
end
return {'ok'}
"""
)

WRITE = (
    _CHECKS
    + """
if plan.step ~= '' and not prepared then return {'conflict'} end
call('HSET', KEYS[4], plan.writer, plan.sequence)
call('EXPIRE', KEYS[4], '86400')
for _, step in ipairs(plan.steps) do
  local command, key = step[1], KEYS[step[2]]
  if command == 'SCATTER' then
    local data, starts, lengths, at = ARGV[step[3]], step[4], step[5], 1
    for j, length in ipairs(lengths) do
      call('SETRANGE', key, starts[j], string.sub(data, at, at + length - 1))
      at = at + length
    end
  elseif command == 'MOVE' then
    call('RENAME', key, KEYS[step[3]])
    call('PERSIST', KEYS[step[3]])
  else
    local arguments = {}
    for j = 3, #step do arguments[j - 2] = ARGV[step[j]] end
    call(command, key, unpack(arguments))
  end
end
for _, name in ipairs(plan.changed) do call('HINCRBY', KEYS[1], 'd:' .. name, '1') end
if plan.next then call('HSET', KEYS[1], 'layout', plan.next) end
if prepared then
  call('HSET', KEYS[1], 'step', plan.step)
  call('UNLINK', KEYS[5])
end
return {'ok'}
"""
)

LEASE = (
    _PLAN
    + """
if (call('GET', KEYS[3]) or plan.writer) ~= plan.writer then return 0 end
call('DEL', KEYS[3])
if plan.time ~= '0' then call('SET', KEYS[3], plan.writer, 'PX', plan.time) end
return 1
"""
)
