"""An agent that is a language model behind an OpenAI-compatible endpoint."""

import json
from typing import Any

import openai

from perdure.agent.baselines import Act
from perdure.agent.episode import Answer, Episode
from perdure.errors import BadInput, Damaged

#: Refused calls cost no action, so a confused model needs a limit of its own.
MAX_REPLIES = 40


def ask_model(episode: Episode, act: Act, *, base_url: str, model: str, key: str | None) -> Answer:
    client = openai.OpenAI(base_url=base_url, api_key=key or "none", timeout=120)
    functions = [{"name": t.name, "description": t.description, "parameters": t.schema} for t in episode.tools]
    tools: Any = [{"type": "function", "function": function} for function in functions]
    messages: list[Any] = [{"role": "user", "content": f"{episode.instructions} Act by calling the tools."}]
    for _ in range(MAX_REPLIES):
        try:
            reply = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
        except (openai.OpenAIError, AttributeError, IndexError, TypeError) as error:
            said = str(error).replace(key, "(the key)") if key else str(error)
            raise Damaged(f"{base_url} did not return a reply from {model}: {said[:500]}") from None
        messages.append(reply.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True))
        for call in reply.tool_calls or []:
            answer = _do(episode, act, call)
            if answer.get("done"):
                return answer
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(answer)})
        if not reply.tool_calls:
            messages.append({"role": "user", "content": "Call a tool. When you have finished, call submit_model."})
    return act("submit_model")


def _do(episode: Episode, act: Act, call: Any) -> Answer:
    try:
        arguments = json.loads(call.function.arguments or "{}")
        if not isinstance(arguments, dict):
            raise BadInput("The arguments must be a JSON object.")
        return act(call.function.name, **arguments)
    except (ValueError, RecursionError) as error:
        if episode.done:
            raise  # The training itself has failed, which is nothing that the model can fix.
        return {"error": str(error)}
