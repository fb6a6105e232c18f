-- Encoding and decoding a document of records.
local items = {}
for index = 1, tonumber(ARGV[1]) do
  items[index] = {id = index, name = 'item ' .. index, price = index * 1.25, tags = {'new', 'sale'}}
end
local cart = cjson.decode(cjson.encode({owner = 'someone', items = items}))
return #cmsgpack.unpack(cmsgpack.pack(cart)).items
