#!lua flags=allow-oom
-- A producer says that it is still there, that it has stored every item, or that it has given up.
--
-- Takes: id, writer, offset (items stored), news ('alive', 'sealed' or 'abandoned').

-- luacheck: read globals batches
-- luacheck: read globals args

local batch, problem = batches.check_writer(args.id, args.writer, args.offset)
if not batch then return problem end
if args.news == 'sealed' then batch.sealed = true end
batch.abandoned = args.news == 'abandoned' or nil
return {}
