"""Run in mistral_common's environment: tokenizes the texts and chats that are on standard input."""

import json
import sys

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

mistral, asked = MistralTokenizer.from_file(sys.argv[1]), json.load(sys.stdin)
plain = mistral.instruct_tokenizer.tokenizer
texts = [plain.encode(text, bos=True, eos=False) for text in asked["texts"]]
requests = [ChatCompletionRequest.from_openai(**chat) for chat in asked["chats"]]
print(json.dumps([texts, [mistral.encode_chat_completion(each).tokens for each in requests]]))
