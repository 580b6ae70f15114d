"""Images in chats: reading them, and cutting them into the tiles that a vision tower takes."""
