-- Bytes and bit operations.
local text = string.rep('The quick brown fox ', tonumber(ARGV[1]) / 20)
local hash = 5381
for index = 1, #text do
  hash = bit.band(bit.bxor(bit.lshift(hash, 5) + hash, text:byte(index)), 0xffffff)
end
return hash
