"""What each engine of these tests runs in its own process."""

from benchmarks.vllm_engines import counters, serve


class Generator:
    def __init__(self, llm):
        self._llm = llm

    def counters(self):
        return counters(self._llm)

    def spoil_states(self):
        import torch

        for layer in self._llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
            with torch.inference_mode():
                for pool in layer.kv_cache if hasattr(layer, "A_log") else ():
                    pool.fill_(5)

    def generate(self, prompts, lengths):
        from vllm import SamplingParams

        # Greedy decoding of random weights soon repeats one token, so it samples.
        sampling = [
            SamplingParams(max_tokens=length, logprobs=5, ignore_eos=True, detokenize=False) for length in lengths
        ]
        outputs = self._llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
        return [
            {
                "prompt": prompt,
                "cached": output.num_cached_tokens,
                "tokens": list(output.outputs[0].token_ids),
                "logprobs": [
                    [[token, each.logprob] for token, each in step.items()] for step in output.outputs[0].logprobs
                ],
            }
            for prompt, output in zip(prompts, outputs, strict=True)
        ]


if __name__ == "__main__":
    serve(Generator)
