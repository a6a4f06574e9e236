//! Checks that budgets are never overspent, and that what a request holds of them is released.

use futures::future::join_all;
use roundhouse_api::FinishReason::{Length, Stop};

use super::*;

on_every_store!(
    random_crowds_never_overspend_and_leave_nothing_held,
    a_reply_without_a_limit_locks_nobody_out,
    each_prompt_and_choice_counts_and_the_last_reply_ends_with_length,
    money_is_charged_by_the_price_of_each_kind_of_token,
    refuse_wants_the_whole_reply_covered_and_warn_stops_nothing,
    a_late_count_replaces_the_estimate,
    a_day_and_a_month_are_each_renewed,
    a_budget_from_a_reload_counts_what_was_spent_before_it,
);

fn daily(tokens: u64) -> Tenant {
    Tenant { budget: Budget { tokens_per_day: Some(tokens), ..Budget::default() }, ..Tenant::default() }
}

impl Replica {
    /// What is left of the budget, which it spends.
    async fn rest(&self) -> usize {
        self.ask(request(1, 10_000)).await.map_or(0, |(usage, _)| usage.prompt_tokens + usage.output_tokens)
    }
}

async fn random_crowds_never_overspend_and_leave_nothing_held(stores: Stores) {
    let (replica, mut limit) = (&Replica::new(&stores, daily(0)).await, 0);
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        limit += rng.u64(200..4000);
        replica.rules.replace(rules(daily(limit)));
        let crowd = (0..rng.usize(1..60)).map(|_| {
            let stop = vec![rng.choice(["", "", "refuses", "breaks"]).unwrap().to_owned()];
            let request =
                Request { n: rng.usize(1..4), stop, ..request(rng.usize(1..80), rng.usize(0..150)) };
            let events_to_read = if rng.bool() { rng.usize(0..100) } else { usize::MAX };
            async move { Some(replica.open(request).await.ok()?.take(events_to_read).count().await) }
        });
        join_all(crowd).await;
        replica.limits.settled().await;
        let totals = replica.totals().await;
        let left = limit as i64 - totals[1] - totals[3];
        assert!(left >= 0, "seed {seed}");
        assert_eq!(replica.rest().await as i64, if left > 1 { left } else { 0 }, "seed {seed}");
    }
}

async fn a_reply_without_a_limit_locks_nobody_out(stores: Stores) {
    let replica = Replica::new(&stores, daily(1000)).await;
    let _idle = replica.open(request(10, 10_000)).await.unwrap();
    assert_eq!(replica.ask(request(10, 900)).await.unwrap().1, [Stop]);
}

async fn each_prompt_and_choice_counts_and_the_last_reply_ends_with_length(stores: Stores) {
    let replica = Replica::new(&stores, daily(100)).await;
    let four = || Request { n: 2, prompts: vec![Prompt::Tokens(vec![0; 10]); 2], ..request(0, 10) };
    assert_eq!(replica.ask(four()).await.unwrap().1, [Stop; 4]);
    let too_long = replica.ask(request(40, 1)).await.unwrap_err();
    assert!(too_long.message.contains("has 40 tokens left, and this request needs 41"), "{too_long}");
    let (usage, reasons) = replica.ask(four()).await.unwrap();
    assert_eq!((usage.output_tokens, reasons), (20, vec![Length; 4]));
    assert_eq!(replica.ask(request(1, 1)).await.unwrap_err().kind, ErrorKind::BudgetSpent);
    let other = Caller { tenant: "b".into(), ..Caller::default() };
    replica.ask(Request { caller: other, ..request(1, 1) }).await.unwrap();
}

async fn money_is_charged_by_the_price_of_each_kind_of_token(stores: Stores) {
    let budget = Budget { cost_per_month: 1.0.try_into().ok(), ..Budget::default() };
    let replica = Replica::new(&stores, Tenant { budget, ..Tenant::default() }).await;
    // 0.1 for the prompt, and 0.02 for its cached part, leave 0.88.
    let (usage, reasons) = replica.ask(Request { seed: Some(200), ..request(300, 10_000) }).await.unwrap();
    assert_eq!((usage.output_tokens, reasons), (440, vec![Length]));
    assert_eq!(replica.totals().await, [1, 300, 200, 440, 1_000_000_000, 0, 300]);
    assert!(
        replica.ask(request(1, 1)).await.unwrap_err().message.contains("budget of 1.00 (`cost_per_month`)")
    );
    replica.ask(Request { model: "free".into(), ..request(100, 100) }).await.unwrap();
    let unpriced = replica.ask(Request { model: "unpriced".into(), ..request(1, 1) }).await;
    assert_eq!(unpriced.unwrap_err().kind, ErrorKind::Forbidden);
}

async fn refuse_wants_the_whole_reply_covered_and_warn_stops_nothing(stores: Stores) {
    let ending = |on_end| Tenant { budget: Budget { on_end, ..daily(100).budget }, ..Tenant::default() };
    let replica = Replica::new(&stores, ending(OnBudgetEnd::Refuse)).await;
    let most = |tokens| Request { max_tokens: Some(tokens), ..request(10, 5) };
    assert_eq!(replica.ask(most(91)).await.unwrap_err().kind, ErrorKind::BudgetSpent);
    replica.ask(most(90)).await.unwrap();
    replica.ask(most(75)).await.unwrap();

    replica.rules.replace(rules(ending(OnBudgetEnd::Warn)));
    for warning in [None, Some("tokens_per_day")] {
        let mut context = RequestContext::default();
        assert_eq!(replica.ask_in(request(10, 200), &mut context).await.unwrap().1, [Stop]);
        assert_eq!(context.limit_status.spent_budget, warning);
    }
}

async fn a_late_count_replaces_the_estimate(stores: Stores) {
    let replica = Replica::new(&stores, daily(1000)).await;
    let mut reply =
        replica.open(Request { stop: vec!["recounts".into()], ..request(100, 300) }).await.unwrap();
    (&mut reply).take(200).count().await;
    assert_eq!(replica.totals().await[..4], [1, 100, 0, 199]);
    reply.count().await;
    assert_eq!(replica.totals().await[..4], [1, 3, 0, 2]);
    assert_eq!(replica.rest().await, 995);
}

async fn a_day_and_a_month_are_each_renewed(stores: Stores) {
    let budget = Budget { tokens_per_month: Some(150), ..daily(100).budget };
    let replica = Replica::new(&stores, Tenant { budget, ..Tenant::default() }).await;
    for (day, tokens) in [("2128-02-27", 100), ("2128-02-28", 50), ("2128-02-29", 0), ("2128-03-01", 100)] {
        let began = Some(day.parse::<Day>().unwrap().next().start() - 1);
        let reply =
            replica.ask_in(request(1, 500), &mut RequestContext { began, ..RequestContext::default() }).await;
        assert_eq!(reply.map_or(0, |(usage, _)| 1 + usage.output_tokens), tokens, "{day}");
    }
}

async fn a_budget_from_a_reload_counts_what_was_spent_before_it(stores: Stores) {
    let replica = Replica::new(&stores, Tenant::default()).await;
    replica.ask(request(400, 400)).await.unwrap();
    replica.rules.replace(rules(daily(1000)));
    assert_eq!(replica.rest().await, 200);
}

#[tokio::test]
async fn what_others_hold_is_waited_for_and_is_no_exhausted_budget() {
    let replica = Replica::new(&Stores::memory(), daily(100)).await;
    let holder = replica.open(request(90, 1)).await.unwrap();
    tokio::time::pause();
    assert_eq!(replica.ask(request(50, 1)).await.unwrap_err().kind, ErrorKind::RateLimited);
    let (waiter, ()) = tokio::join!(replica.ask(request(50, 1)), async { drop(holder) });
    waiter.unwrap();
}
