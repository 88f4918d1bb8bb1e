"""Chat templates differ in what they take and in how they end a turn. Both are found by rendering sample chats."""
