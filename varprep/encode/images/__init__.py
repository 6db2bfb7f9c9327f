"""Images in chats: where a record has them, and the tokens that the model's processor writes for each."""
