//! Checks the request rates, the token rates and the concurrency limits.

use std::time::Duration;

use roundhouse_api::Rates;

use super::*;

on_every_store!(
    a_slot_is_held_exactly_as_long_as_its_request_however_that_ends,
    a_reply_is_never_cut_and_its_tokens_refuse_the_next,
    tokens_that_were_not_used_are_given_back,
    a_key_and_a_model_have_their_own_rates_and_a_refusal_spends_none,
);

fn limited(requests: u32, tokens: u32, at_once: u32) -> Rates {
    let [requests_per_minute, tokens_per_minute, max_concurrent] =
        [requests, tokens, at_once].map(|n| n.try_into().ok());
    Rates { requests_per_minute, tokens_per_minute, max_concurrent }
}

async fn replica(stores: &Stores, rates: Rates) -> Replica {
    Replica::new(stores, Tenant { rates, ..Tenant::default() }).await
}

async fn a_slot_is_held_exactly_as_long_as_its_request_however_that_ends(stores: Stores) {
    let (replica, mut rng, mut open) =
        (replica(&stores, limited(0, 0, 3)).await, fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..1000 {
        let call = replica
            .open(Request { stop: vec![rng.choice(["refuses", ""]).unwrap().into()], ..request(1, 9) });
        if rng.u8(0..4) == 0 {
            drop((futures::FutureExt::now_or_never(call), open.pop()));
            // What was dropped is on its way to the store before the next request is.
            tokio::task::yield_now().await;
            continue;
        }
        match call.await {
            Ok(reply) => open.push(reply),
            Err(error) => assert_eq!(error.kind == ErrorKind::RateLimited, open.len() == 3),
        }
        assert!(open.len() <= 3);
    }
}

async fn a_reply_is_never_cut_and_its_tokens_refuse_the_next(stores: Stores) {
    let replica = replica(&stores, limited(0, 100, 0)).await;
    let mut reply = replica.open(request(150, 450)).await.unwrap();
    assert_eq!((&mut reply).take(300).count().await, 300);
    // The stream does not wait for its charges to arrive.
    while replica.ask(request(1, 1)).await.unwrap_err().retry_after.unwrap() < Duration::from_secs(150) {}
    assert_eq!(reply.filter(|event| std::future::ready(event.is_ok())).count().await, 153);
    let refusal = replica.ask(request(1, 1)).await.unwrap_err();
    assert!(refusal.message.contains("100 tokens a minute (`tokens_per_minute`)"), "{refusal}");
    assert!((270..=301).contains(&refusal.retry_after.unwrap().as_secs()));
}

async fn tokens_that_were_not_used_are_given_back(stores: Stores) {
    let replica = replica(&stores, limited(0, 100, 0)).await;
    for _ in 0..3 {
        let failure = replica.ask(Request { stop: vec!["refuses".into()], ..request(90, 1) }).await;
        assert_eq!(failure.unwrap_err().kind, ErrorKind::BadBackend);
    }
    let _reserved = replica.open(request(90, 1)).await.unwrap();
    assert_eq!(replica.ask(request(90, 1)).await.unwrap_err().kind, ErrorKind::RateLimited);
}

async fn a_key_and_a_model_have_their_own_rates_and_a_refusal_spends_none(stores: Stores) {
    let per_model = [("m".to_owned(), limited(2, 0, 0))].into();
    let tenant = Tenant {
        name: "a".into(),
        rates: limited(3, 0, 0),
        per_key: roundhouse_api::Quota { requests_per_minute: 1.try_into().ok(), ..Default::default() },
        per_model,
        ..Tenant::default()
    };
    let replica = Replica::new(&stores, tenant.clone()).await;
    for (key, model, refusal) in [
        ("1", "m", ""),
        ("1", "other", "of 1 requests a minute for this key"),
        ("2", "m", ""),
        ("3", "m", "of 2 requests a minute for this model"),
        ("3", "other", ""),
        ("4", "other", "of 3 requests a minute (`requests_per_minute`); try again in"),
    ] {
        let caller = tenant.caller(key.into(), None);
        let said = replica.ask(Request { caller, model: model.into(), ..request(1, 1) }).await.err();
        let said = said.map(|error| error.message).unwrap_or_default();
        assert!(said.contains(refusal) && said.is_empty() == refusal.is_empty(), "{key} {model}: {said}");
    }
}

#[tokio::test]
async fn random_traffic_never_passes_the_rate_and_retry_after_is_enough() {
    let (replica, mut rng) =
        (replica(&Stores::memory(), Rates::default()).await, fastrand::Rng::with_seed(1));
    let rate = RateLimiter { rules: replica.rules.clone(), limits: replica.limits.clone() };
    tokio::time::pause();
    for _ in 0..20 {
        let (limit, mut passed, start) = (rng.u32(1..40), 0, tokio::time::Instant::now());
        replica.rules.replace(rules(Tenant { rates: limited(limit, 0, 0), ..Tenant::default() }));
        for _ in 0..200 {
            if let Err(refusal) = rate.admit(&mut request(1, 1), &mut RequestContext::default()).await {
                assert!(passed >= limit);
                tokio::time::advance(refusal.retry_after.unwrap()).await;
                assert!(rate.admit(&mut request(1, 1), &mut RequestContext::default()).await.is_ok());
            }
            passed += 1;
            assert!(
                f64::from(passed) <= f64::from(limit) * (1.0 + start.elapsed().as_secs_f64() / 60.0) + 1e-3
            );
            tokio::time::advance(Duration::from_millis(rng.u64(0..500))).await;
        }
        tokio::time::advance(Duration::from_secs(3600)).await;
    }
}
