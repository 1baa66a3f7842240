"""Instruction data, which has a prompt and a response where chat data has a conversation."""

from typing import Any

from mmproc.core.processor import BaseProcessor, keys_read, param, registry


@registry.register_processor("prompt_to_messages")
class PromptToMessages(BaseProcessor):
    """Replaces `prompt`, any `context` and `response` by `messages` of two turns, which `chat` can read.

    Example:
        >>> PromptToMessages()({"prompt": "Add these.", "context": "1, 2", "response": "3"})["messages"]
        [{'role': 'user', 'content': 'Add these.\\n\\n1, 2'}, {'role': 'assistant', 'content': '3'}]
    """

    class Params:
        prefix: str = param("It is put before each prompt that lacks it. `<image>` marks the place of a picture.", "")

    deterministic = thread_safe = True
    reads = ("prompt", "response")
    also_reads = ("context",)
    writes = ("messages",)
    uses_up = ("prompt", "context", "response")

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        keys_read(self.reads, item)
        prompt, context = item["prompt"], item.get("context")
        if isinstance(prompt, str):  # `chat` reports any other as a bad sample.
            prompt = (
                self.params.prefix * (self.params.prefix not in prompt) + prompt + (f"\n\n{context}" if context else "")
            )
        return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": item["response"]}]}
