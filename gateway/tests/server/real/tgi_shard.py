"""A stand-in for TGI's model server, so that its real router can run on a CPU. transformers generates.

Usage: tgi_shard.py SOCKET MODEL, with the modules that protoc makes of TGI's proto/v3/generate.proto on the path.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import generate_pb2 as pb
import generate_pb2_grpc as rpc
import grpc
import torch
import transformers as hf

socket, name = sys.argv[1:]
tokenizer = hf.AutoTokenizer.from_pretrained(name)
model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def tokens(ids, logprobs, texts):
    return pb.Tokens(
        ids=ids, logprobs=logprobs, texts=texts, is_special=[id in tokenizer.all_special_ids for id in ids]
    )


class Sequence:
    def __init__(self, request):
        self.request, self.cache, self.output, self.text = request, None, [], ""
        text = "".join(chunk.text for chunk in request.input_chunks.chunks)
        self.prompt = tokenizer.encode(text, add_special_tokens=request.add_special_tokens)
        values = request.parameters
        filters = [
            hf.RepetitionPenaltyLogitsProcessor(values.repetition_penalty) if values.repetition_penalty != 1 else None,
            hf.TemperatureLogitsWarper(values.temperature) if values.temperature != 1 else None,
            hf.TopKLogitsWarper(values.top_k) if values.top_k else None,
            hf.TopPLogitsWarper(values.top_p) if values.top_p < 1 else None,
        ]
        self.filters = hf.LogitsProcessorList(filter(None, filters))
        self.generator = torch.Generator().manual_seed(values.seed) if values.do_sample else None

    @torch.inference_mode()
    def step(self):
        result = model(torch.tensor([self.output[-1:] or self.prompt]), past_key_values=self.cache, logits_to_keep=1)
        self.cache = result.past_key_values
        logprobs = self.filters(torch.tensor([self.prompt + self.output]), result.logits[:, -1])[0].log_softmax(0)
        token = int(logprobs.exp().multinomial(1, generator=self.generator) if self.generator else logprobs.argmax())
        self.output.append(token)
        before, self.text = self.text, tokenizer.decode(self.output).rstrip("\ufffd")
        drawn = tokens([token], [logprobs[token]], [self.text[len(before) :]])
        generation = pb.Generation(request_id=self.request.id, tokens=drawn)
        if self.request.top_n_tokens:
            values, ids = (part.tolist() for part in logprobs.topk(self.request.top_n_tokens))
            generation.top_tokens.append(tokens(ids, values, [tokenizer.decode([id]) for id in ids]))

        # TGI looks at the length first.
        limits = self.request.stopping_parameters
        endings = [
            (pb.FINISH_REASON_LENGTH, len(self.output) >= limits.max_new_tokens),
            (pb.FINISH_REASON_EOS_TOKEN, token == tokenizer.eos_token_id),
            (pb.FINISH_REASON_STOP_SEQUENCE, self.text.endswith(tuple(limits.stop_sequences))),
        ]
        for reason in [reason for reason, holds in endings if holds][:1]:
            whole = pb.GeneratedText(text=self.text, generated_tokens=len(self.output), finish_reason=reason)
            generation.generated_text.CopyFrom(whole)
        return generation


class Shard(rpc.TextGenerationServiceServicer):
    def __init__(self):
        self.batches = {}

    def keep(self, id, sequences):
        self.batches[id] = sequences
        ids, slots = [one.request.id for one in sequences], sum(len(one.request.slots) for one in sequences)
        return pb.CachedBatch(id=id, request_ids=ids, size=len(ids), current_tokens=len(ids), max_tokens=slots)

    def run(self, response, id, sequences):
        generations = [one.step() for one in sequences]
        is_over = all(one.HasField("generated_text") for one in generations)
        return response(generations=generations, batch=None if is_over else self.keep(id, sequences))

    def Info(self, request, _):
        return pb.InfoResponse(dtype="torch.float32", device_type="cpu", attention_impl="paged", block_size=16)

    def Health(self, request, _):
        return pb.HealthResponse()

    def ServiceDiscovery(self, request, _):
        return pb.ServiceDiscoveryResponse(urls=[f"unix://{socket}"])

    def Warmup(self, request, _):
        return pb.WarmupResponse(max_supported_total_tokens=65536, max_input_tokens=2047, max_total_tokens=2048)

    def ClearCache(self, request, _):
        self.batches.pop(request.id, None)
        return pb.ClearCacheResponse()

    def FilterBatch(self, request, _):
        kept = [one for one in self.batches.pop(request.batch_id) if one.request.id in request.request_ids]
        return pb.FilterBatchResponse(batch=self.keep(request.batch_id, kept))

    def Prefill(self, request, _):
        return self.run(pb.PrefillResponse, request.batch.id, [Sequence(one) for one in request.batch.requests])

    def Decode(self, request, _):
        sequences = [one for batch in request.batches for one in self.batches.pop(batch.id)]
        return self.run(pb.DecodeResponse, request.batches[0].id, sequences)


server = grpc.server(ThreadPoolExecutor(1))
rpc.add_TextGenerationServiceServicer_to_server(Shard(), server)
server.add_insecure_port(f"unix://{socket}")
server.start()
server.wait_for_termination()
