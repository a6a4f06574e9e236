-- Records what one replica wants and holds of something that has ARGV[2] slots, and grants it up to ARGV[5] of them.
--
-- KEYS[1] is a hash with a field for each replica: "wanted held last_turn expiry".
-- Returns the grant, and then wanted and last_turn of this replica and of each other.
local process, slots, wanted, held, asked = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local had_turn, life = ARGV[6] == '1', tonumber(ARGV[7])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local answer, last_turn = { 0, wanted, 0 }, 0
local fields = redis.call('HGETALL', KEYS[1])
for index = 1, #fields, 2 do
  local their_wanted, their_held, their_turn, expiry = string.match(fields[index + 1], '(%S+) (%S+) (%S+) (%S+)')
  if tonumber(expiry) <= now then
    redis.call('HDEL', KEYS[1], fields[index])
  elseif fields[index] == process then
    last_turn = tonumber(their_turn)
  else
    slots = slots - tonumber(their_held)
    table.insert(answer, tonumber(their_wanted))
    table.insert(answer, tonumber(their_turn))
  end
end
if had_turn then last_turn = now end
answer[1], answer[3] = math.max(math.min(asked, slots), 0), last_turn
-- Until the replica has this answer, it may use all that it held.
redis.call('HSET', KEYS[1], process, string.format('%.0f %.0f %.0f %.0f', wanted, math.max(held, answer[1]), last_turn, now + life))
redis.call('PEXPIRE', KEYS[1], life)
return answer
