"""OpenAI's routes: models, completions, chat completions, responses, embeddings and speech.

`routes` parses a body from `requests`, `choices` runs its generations, and `replies` writes them.
`responses` reads its route's request as a chat, and `audio` has the two routes that take a file.
"""
