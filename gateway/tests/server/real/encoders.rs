//! Two real encoders, against what `encoders.py` had sentence-transformers compute.

use roundhouse_testkit::{Reply, Server, merged};
use serde::Deserialize;
use serde_json::{Value, json};

use super::serve;

#[derive(Deserialize)]
struct Expected {
    starts: Vec<Vec<f64>>,
    logits: Vec<f64>,
}

fn expected() -> Expected {
    serde_json::from_str(include_str!("encoders.json")).unwrap()
}

/// The last is too long for either model.
fn texts() -> Value {
    json!([
        "The sleeper departs at 23:15.",
        "Trains run on rails.",
        "Grüße aus 東京 🚂",
        "A long night. ".repeat(200)
    ])
}

fn post(server: &Server, route: &str, body: Value) -> Reply {
    server.request("POST", &format!("/v1/{route}"), &[], merged(body, json!({"model": "m"})).to_string())
}

#[test]
#[ignore = "needs all-MiniLM-L6-v2"]
fn embeddings_match_sentence_transformers() {
    let server = serve(&["sentence-transformers/all-MiniLM-L6-v2", "--name", "m"]);
    post(&server, "embeddings", json!({"input": texts()})).error(400, "256 tokens, but `input[3]`");
    let reply =
        post(&server, "embeddings", json!({"input": texts(), "truncate_prompt_tokens": -1})).ok().json();
    for (index, start) in expected().starts.iter().enumerate() {
        let vector = Vec::<f64>::deserialize(&reply["data"][index]["embedding"]).unwrap();
        assert!(
            vector.len() == 384 && vector.iter().zip(start).all(|(a, b)| (a - b).abs() < 1e-4),
            "{vector:?}"
        );
    }
    server.complete(json!({})).error(400, "for embedding");
    assert!(server.greeting.contains("/v1/embeddings"));
}

#[test]
#[ignore = "needs ms-marco-MiniLM-L6-v2"]
fn rerank_scores_match_sentence_transformers() {
    let server = serve(&["cross-encoder/ms-marco-MiniLM-L6-v2", "--name", "m"]);
    let body = json!({"query": "When does the night train leave?", "documents": texts(), "truncate_prompt_tokens": -1});
    let (reply, logits) = (post(&server, "rerank", body).ok().json(), expected().logits);
    let mut order = Vec::from_iter(0..logits.len());
    order.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
    for (place, index) in order.into_iter().enumerate() {
        let result = &reply["results"][place];
        let score = result["relevance_score"].as_f64().unwrap();
        assert!(
            result["index"] == index && ((score / (1.0 - score)).ln() - logits[index]).abs() < 2e-3,
            "{result}"
        );
    }
    post(&server, "embeddings", json!({"input": "a"})).error(400, "for reranking");
}
