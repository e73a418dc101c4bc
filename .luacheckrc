-- Each Lua file declares the shared names that it uses, as jobs/paceq/store/lua/prelude.lua explains.
-- These are the only names that need no declaration: the part of Redis's own environment that paceq uses.
std = {
  read_globals = {
    'cmsgpack', 'redis', 'struct',
    'ipairs', 'math', 'next', 'pairs', 'select', 'setmetatable', 'string', 'table', 'tonumber', 'type', 'unpack',
  },
}
max_line_length = 120

-- The prelude's locals are there for the other files, so they are unused, unread or unset in the prelude itself.
files['jobs/paceq/store/lua/prelude.lua'] = {ignore = {'211', '221', '231'}}
