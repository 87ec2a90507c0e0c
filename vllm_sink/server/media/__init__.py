"""Images, video and audio in a stream.

A chat's view is chosen on *references* to its items, which hold no data. An item is decoded only when its
size is not known yet, or when it is in the prompt and vLLM's processor cache lacks it.
"""
