-- Claims messages that no courier has had yet.

local streams = depth > 0 and call('XREADGROUP', 'GROUP', GROUP, CONSUMER, 'COUNT', most, 'STREAMS', queue_key, '>')
return streams and parcels_of(streams[1][2]) or {}
