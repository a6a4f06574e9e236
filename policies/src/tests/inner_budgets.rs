//! Checks the budgets of keys, members and end users, which lie inside their tenant's.

use futures::future::join_all;
use roundhouse_api::{KeyProfile, Quota};

use super::*;

on_every_store!(
    random_crowds_overspend_no_budget_at_any_level,
    a_new_budget_counts_what_was_spent_without_one_and_by_other_processes,
    names_that_are_stored_alike_are_one_end_user,
);

fn daily(tokens: u64) -> Quota {
    Quota { tokens_per_day: Some(tokens), ..Quota::default() }
}

/// The request, made with a key of `owner`.
fn by(key: &str, owner: &str, quota: Quota, end_user: Option<&str>, request: Request) -> Request {
    let profile = KeyProfile { owner: Some(owner.into()), quota, ..KeyProfile::default() };
    let caller = Caller { key: key.into(), profile: Some(profile.into()), ..request.caller };
    Request { caller, end_user: end_user.map(Into::into), ..request }
}

async fn new_key(store: &Store, owner: &str) -> String {
    let key = NewKey { tenant: "a".into(), owner: Some(owner.into()), ..NewKey::default() };
    store.create_key(key).await.unwrap().first("id").text().into()
}

async fn random_crowds_overspend_no_budget_at_any_level(stores: Stores) {
    let replica = &Replica::new(&stores, Tenant::default()).await;
    let mut keys = Vec::new();
    for owner in ["ann", "ann", "bo", "cy"] {
        keys.push((new_key(&replica.store, owner).await, owner));
    }
    let mut limits = [0; 4];
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        limits = limits.map(|limit| limit + rng.u64(100..1500));
        let budget = Budget { tokens_per_day: Some(limits[0]), ..Budget::default() };
        let [_, per_key, per_member, per_end_user] = limits.map(daily);
        replica.rules.replace(rules(Tenant {
            budget,
            per_key,
            per_member,
            per_end_user,
            ..Tenant::default()
        }));
        let crowd = (0..40).map(|_| {
            let (key, owner) = rng.choice(&keys).unwrap();
            let end_user = rng.choice([None, Some("x"), Some("y")]).unwrap();
            let request =
                by(key, owner, Quota::default(), end_user, request(rng.usize(1..40), rng.usize(0..150)));
            async move { drop(replica.ask(request).await) }
        });
        join_all(crowd).await;
        replica.limits.settled().await;
        replica.ledger.flush().await.unwrap();
        let mut closest = u64::MAX;
        for (by, limit) in
            [Dimension::Tenant, Dimension::Key, Dimension::Owner, Dimension::EndUser].into_iter().zip(limits)
        {
            let rows = replica.store.usage(&lately(), &[by], &Default::default()).await.unwrap().rows;
            for row in rows.iter().filter(|row| row[0] != Cell::Null) {
                let spent = [6, 4].map(|from_end| row[row.len() - from_end].integer().unwrap() as u64);
                closest = closest
                    .min(limit.checked_sub(spent[0] + spent[1]).unwrap_or_else(|| panic!("seed {seed}")));
            }
        }
        assert!(closest <= 40, "seed {seed}: no budget was reached");
    }
}

async fn a_new_budget_counts_what_was_spent_without_one_and_by_other_processes(stores: Stores) {
    let mut replica = Replica::new(&stores, Tenant::default()).await;
    for level in ["key", "member", "end user"] {
        let key = new_key(&replica.store, level).await;
        let ask = async |replica: &Replica, limit: Option<u64>, output| {
            let quota = |here| {
                if here == level {
                    Quota { tokens_per_month: limit, ..Quota::default() }
                } else {
                    Quota::default()
                }
            };
            let tenant =
                Tenant { per_member: quota("member"), per_end_user: quota("end user"), ..Tenant::default() };
            replica.rules.replace(rules(tenant));
            let reply = replica.ask(by(&key, level, quota("key"), Some(level), request(10, output))).await;
            replica.ledger.flush().await.unwrap();
            reply.map(|(usage, _)| usage.output_tokens)
        };
        assert_eq!(ask(&replica, None, 20).await, Ok(20));
        assert_eq!(ask(&replica, Some(100), 15).await, Ok(15));
        if !matches!(stores.store, StoreUrl::Memory) {
            replica = Replica::new(&stores, Tenant::default()).await;
        }
        assert_eq!(ask(&replica, Some(100), 1000).await, Ok(35), "{level}");
        let refusal = ask(&replica, Some(100), 1).await.unwrap_err();
        assert!(
            refusal.kind == ErrorKind::BudgetSpent && refusal.message.contains(" for this "),
            "{refusal}"
        );
        assert_eq!(ask(&replica, Some(120), 1000).await, Ok(10), "{level}");
    }
}

#[tokio::test]
async fn a_tenant_has_a_bounded_number_of_end_users_with_budgets() {
    let replica =
        Replica::new(&Stores::memory(), Tenant { per_end_user: daily(100), ..Tenant::default() }).await;
    let ask =
        async |name: usize| replica.ask(Request { end_user: Some(name.to_string()), ..request(1, 1) }).await;
    for name in 0..60 {
        let of_member = by("key", "ann", Quota::default(), Some(&format!("made up {name}")), request(1, 1));
        assert_eq!(replica.ask(of_member).await.is_ok(), name < 5);
    }
    for name in 0..50 {
        ask(name).await.unwrap();
    }
    assert!(ask(50).await.unwrap_err().message.contains("50 end users"));
    ask(0).await.unwrap();
}

async fn names_that_are_stored_alike_are_one_end_user(stores: Stores) {
    let replica = Replica::new(&stores, Tenant { per_end_user: daily(10), ..Tenant::default() }).await;
    let ask = async |name: &str| replica.ask(Request { end_user: Some(name.into()), ..request(9, 1) }).await;
    ask("a\0").await.unwrap();
    ask("a\u{fffd}").await.unwrap_err();
    replica.ledger.flush().await.unwrap();
}

#[tokio::test]
async fn a_name_that_two_people_have_revokes_the_keys_of_neither() {
    let store = Stores::memory().open().await;
    for subject in ["1", "2"] {
        let owner = Some(subject.into());
        let key = NewKey { tenant: "a".into(), owner, owner_name: Some("Ann".into()), ..NewKey::default() };
        store.create_key(key).await.unwrap();
    }
    assert_eq!(
        store.revoke_keys_of("ann", None).await.err().map(|error| error.kind),
        Some(ErrorKind::Conflict)
    );
    assert_eq!(store.revoke_keys_of("1", None).await.unwrap().rows.len(), 1);
}
