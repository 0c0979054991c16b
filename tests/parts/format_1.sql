-- A database in format 1. Every release must open it: add a file for a new format, and leave this one as it is.
CREATE TABLE documents (name TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE events (seq INTEGER PRIMARY KEY, body TEXT NOT NULL);
PRAGMA user_version = 1;
INSERT INTO documents VALUES ('definitions', '{
  "groups": {"2": {"id": 2, "name": "o''; DROP TABLE events; -- é", "members": ["GPU-a", "GPU-b"]}},
  "field_groups": {"4": {"id": 4, "name": "heat", "fields": [150, 140]}},
  "watches": {"1": {"id": 1, "group": 2, "fields": [160], "interval_s": 0.5, "max_age_s": 600.0}},
  "slots": {"00000000:18:00.0": "GPU-a", "00000000:1F:00.0": null},
  "detached_in_boot": "boot", "last_group": 3, "last_field_group": 4, "last_watch": 1
}');
INSERT INTO events VALUES (7, '{"seq": 7, "time": 1798188456.5, "kind": "xid", "gpu": 0, "uuid": "GPU-a",
  "message": "GPU 0 (00000000:18:00.0) raised XID 79", "data": {"xid": 79}}');
