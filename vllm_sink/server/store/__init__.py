"""Stored chats: the Responses API's `previous_response_id` and its Conversations, in SQLite or PostgreSQL.

`turns` serves a turn, on a `StoredChat` that loads only what the turn's view can depend on. `routes` has the
rest of the API. `chats` and `transcript` hold the queries, on the tables of `schema`.
"""
