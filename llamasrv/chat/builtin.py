"""The templates that `--chat-template` knows by llama.cpp's names."""

import json

from llamasrv.errors import ModelError


def _turns(user: str, assistant: str, system: str | None, opening: str | None = None) -> str:
    """Each role's text goes at its `{}`. Without `system`, such messages become part of the user's."""
    frames = {"user": user, "assistant": assistant} | ({"system": system} if system else {})
    around = json.dumps({role: frame.split("{}") for role, frame in frames.items()}, ensure_ascii=False)
    opening = json.dumps(assistant.split("{}")[0] if opening is None else opening, ensure_ascii=False)
    return (
        f"{{% set around = {around} %}}"
        "{% for message in messages %}"
        "{{ around[message.role][0] + message.content + around[message.role][1] }}"
        "{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}"
    )


def _alike(frame: str) -> str:
    return _turns(*(frame.replace("ROLE", role) for role in ("user", "assistant", "system")))


_BUILT_IN = {
    "chatml": _alike("<|im_start|>ROLE\n{}<|im_end|>\n"),
    "deepseek3": _turns("<｜User｜>{}", "<｜Assistant｜>{}<｜end▁of▁sentence｜>", "{}\n\n"),
    "gemma": _turns("<start_of_turn>user\n{}<end_of_turn>\n", "<start_of_turn>model\n{}<end_of_turn>\n", None),
    "llama2": _turns("[INST] {} [/INST]", "{}</s>", None),
    "llama3": _alike("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"),
    "mistral-v1": _turns(" [INST] {} [/INST]", " {}</s>", None, ""),
    "mistral-v3": _turns("[INST] {}[/INST]", " {}</s>", None, ""),
    "mistral-v3-tekken": _turns("[INST]{}[/INST]", "{}</s>", None),
    "mistral-v7": _turns("[INST] {}[/INST]", " {}</s>", "[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", ""),
    "mistral-v7-tekken": _turns("[INST]{}[/INST]", "{}</s>", "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]"),
    "phi3": _alike("<|ROLE|>\n{}<|end|>\n"),
    "phi4": _alike("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    "vicuna": _turns("USER: {}\n", "ASSISTANT: {}</s>\n", "{}\n\n", "ASSISTANT:"),
    "zephyr": _alike("<|ROLE|>\n{}<|endoftext|>\n"),
}


def template_source(given: str) -> str:
    """`given` is Jinja already, or a name."""
    if "{{" in given or "{%" in given:
        return given
    if (name := given.strip()) not in _BUILT_IN:
        raise ModelError(f"the chat template {name[:40]!r} is neither Jinja nor one of: {', '.join(_BUILT_IN)}")
    return _BUILT_IN[name]
