//! One file for each engine, and for each wire format that several share.

mod chat;
mod completions;
mod dynamo;
mod generate;
mod llamacpp;
mod lmdeploy;
mod logprobs;
mod nim;
mod ollama;
mod openai;
mod sglang;
mod tgi;
mod triton;
mod trtllm;
mod vllm;

pub(crate) use self::openai::ROUNDHOUSE;
use crate::Dialect;

/// In the order in which they are recognised: NIM wraps vLLM, and SGLang imitates Ollama.
pub const DIALECTS: [&Dialect; 11] = [
    &nim::NIM,
    &vllm::VLLM,
    &sglang::SGLANG,
    &trtllm::TRTLLM,
    &llamacpp::LLAMACPP,
    &lmdeploy::LMDEPLOY,
    &dynamo::DYNAMO,
    &ollama::OLLAMA,
    &tgi::TGI,
    &triton::TRITON,
    &openai::OPENAI,
];
