-- Arithmetic, branches and math functions: a sieve of primes, and statistics of pseudo-random samples.
local limit = tonumber(ARGV[1])
local is_composite, prime_count = {}, 0
for number = 1, limit do is_composite[number] = false end
for number = 2, limit do
  if not is_composite[number] then
    prime_count = prime_count + 1
    for multiple = number * number, limit, number do is_composite[multiple] = true end
  end
end
local state, sum, square_sum, maximum = 1, 0, 0, 0
for _ = 1, limit do
  state = state * 16807 % 2147483647
  local sample = math.floor(state / 65536)
  sum = sum + sample
  square_sum = square_sum + sample * sample
  if sample > maximum then maximum = sample end
end
return {prime_count, maximum, math.sqrt(square_sum / limit - (sum / limit) ^ 2)}
