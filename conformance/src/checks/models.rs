//! The list of models.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, shape, "The list of models has the API's shape."),
    check!(Required, listed, "The model that answers is in the list."),
    check!(Required, retrieve, "A model can be fetched by its id."),
    check!(Required, unknown, "Fetching a model that does not exist is a 404."),
];

async fn shape(p: &Probe) -> Outcome {
    shaped(&*p.offered(&Request::get(MODELS)).await?, "models", Loose)
}

async fn listed(p: &Probe) -> Outcome {
    let reply = p.offered(&Request::get(MODELS)).await?;
    let ids = Vec::from_iter(items(&reply.json["data"]).iter().map(|model| text(&model["id"])));
    assure!(ids.contains(&&*p.client.model), "{ids:?}, without {:?}", p.client.model);
    Ok(())
}

fn fetch(id: &str) -> Request {
    let id = percent_encoding::utf8_percent_encode(id, percent_encoding::NON_ALPHANUMERIC);
    Request::get(&format!("{MODELS}/{id}"))
}

async fn retrieve(p: &Probe) -> Outcome {
    let reply = p.offered(&fetch(&p.client.model)).await?;
    assure!(reply.json["id"] == p.client.model, "{}", reply.summary());
    shaped(&reply, "model", Loose)
}

async fn unknown(p: &Probe) -> Outcome {
    p.offered(&fetch(&p.client.model)).await?;
    let reply = p.send(&fetch("absent")).await?;
    assure!(reply.status == 404, "{}", reply.summary());
    Ok(())
}
