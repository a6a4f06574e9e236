-- One claim, as memory.rs makes it. KEYS has its counters, then its buckets.
--
-- A counter is one hash, so that it is never half there:
--   spent, held      sums of the fields below
--   p:PROCESS        "spent version"
--   l:LEASE          "amount expiry"
--   seeded, sweep    until when the ledger's figures in it are trusted; when to look for expired leases
local claim, process, lease = cjson.decode(ARGV[1]), 'p:' .. ARGV[2], 'l:' .. ARGV[3]
local lease_life, PARTS, SHARE = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local SEED_LIFE = 60000
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Lua would write a large number with an exponent.
local function whole(number) return string.format('%.0f', number) end
local function join(first, second) return whole(first) .. ' ' .. whole(second) end
local function split(text)
  local first, second = string.match(text or '0 0', '(%S+) (%S+)')
  return tonumber(first), tonumber(second)
end

-- A lease expires only if its process has died. What that spent under it is in the ledger alone.
local function sweep(key, tally)
  local fields = redis.call('HGETALL', key)
  for index = 1, #fields, 2 do
    if string.sub(fields[index], 1, 2) == 'l:' then
      local amount, expiry = split(fields[index + 1])
      if expiry <= now then
        redis.call('HDEL', key, fields[index], 'seeded')
        tally.held, tally.seeded = tally.held - amount, false
      end
    end
  end
  redis.call('HSET', key, 'sweep', whole(now + lease_life / 10))
end

local function learn(key, counter)
  local stored = redis.call('HMGET', key, 'spent', 'held', 'seeded', 'sweep')
  local tally = { spent = tonumber(stored[1] or 0), held = tonumber(stored[2] or 0), seeded = now < tonumber(stored[3] or 0) }
  if tonumber(stored[4] or 0) <= now then sweep(key, tally) end
  if counter.own then
    local spent, version = split(redis.call('HGET', key, process))
    if counter.own.version >= version then
      redis.call('HSET', key, process, join(counter.own.spent, counter.own.version))
      tally.spent = tally.spent + counter.own.spent - spent
    end
  end
  if counter.seed then
    for _, seed in ipairs(counter.seed) do
      local spent, version = split(redis.call('HGET', key, 'p:' .. seed[1]))
      if seed[2] > spent then
        redis.call('HSET', key, 'p:' .. seed[1], join(seed[2], version))
        tally.spent = tally.spent + seed[2] - spent
      end
    end
    redis.call('HSET', key, 'seeded', whole(now + SEED_LIFE))
    tally.seeded = true
  end
  tally.mine = split(redis.call('HGET', key, lease))
  tally.held = tally.held - tally.mine
  return tally
end

local fits, seeded, units, tallies, levels = true, true, claim.most, {}, {}
for index, counter in ipairs(claim.counters) do
  local tally = learn(KEYS[index], counter)
  local room = counter.limit - tally.spent - tally.held
  seeded = seeded and (tally.seeded or not counter.own)
  fits = fits and counter.fixed + counter.each * claim.least <= math.max(room, 0)
  if counter.each > 0 then
    units = math.min(units, math.floor((room - counter.fixed) / counter.each / SHARE))
  end
  tallies[index] = tally
end
for index, bucket in ipairs(claim.buckets) do
  local level, at = split(redis.call('GET', KEYS[#tallies + index]))
  levels[index] = math.max(level - math.max(now - at, 0) * bucket.limit, 0)
  fits = fits and levels[index] + bucket.need * PARTS <= bucket.limit * PARTS
end

local REFUSED, UNSEEDED = -1, -2
local verdict = math.max(units, claim.least)
if not claim.forced and not seeded and not claim.unseeded then
  verdict = UNSEEDED
elseif not claim.forced and not fits then
  verdict = REFUSED
end

local answer = { verdict }
for index, counter in ipairs(claim.counters) do
  local key, tally = KEYS[index], tallies[index]
  local mine = tally.mine
  if verdict >= 0 then mine = counter.fixed + counter.each * verdict end
  if verdict == REFUSED then mine = math.min(mine, counter.fixed) end
  if mine > 0 then
    redis.call('HSET', key, lease, join(mine, now + lease_life))
  else
    redis.call('HDEL', key, lease)
  end
  redis.call('HSET', key, 'spent', whole(tally.spent), 'held', whole(tally.held + mine))
  redis.call('EXPIRE', key, counter.life)
  table.insert(answer, tally.spent)
  table.insert(answer, tally.held)
end
for index, bucket in ipairs(claim.buckets) do
  local level = levels[index]
  if verdict >= 0 then
    level = math.max(level + bucket.take * PARTS, 0)
    redis.call('SET', KEYS[#tallies + index], join(level, now), 'PX', whole(level / bucket.limit + 1))
  end
  table.insert(answer, level)
end
return answer
