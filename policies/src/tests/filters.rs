//! What a policy can do to a reply's events.

use async_trait::async_trait;

use super::*;

/// A policy that is its own permit. Its rule gets each event, and the events that it holds back.
#[derive(Clone)]
struct Guard {
    rule: Rule,
    held: Vec<Event>,
}

type Rule = fn(Event, &mut Vec<Event>) -> Result<Flow, Error>;

#[async_trait]
impl Policy for Guard {
    async fn admit(&self, _: &mut Request, _: &mut RequestContext) -> Result<Option<Box<dyn Permit>>, Error> {
        Ok(Some(Box::new(self.clone())))
    }
}

impl Permit for Guard {
    fn event_filter(&mut self) -> Option<&mut dyn EventFilter> {
        Some(self)
    }
}

#[async_trait]
impl EventFilter for Guard {
    async fn filter(&mut self, event: Event) -> Result<Flow, Error> {
        (self.rule)(event, &mut self.held)
    }

    async fn flush(&mut self) -> Result<Vec<Event>, Error> {
        Ok(std::mem::take(&mut self.held))
    }
}

fn guard(rule: Rule) -> Arc<dyn Policy> {
    Arc::new(Guard { rule, held: Vec::new() })
}

fn shout(mut event: Event, _: &mut Vec<Event>) -> Result<Flow, Error> {
    if let Event::Text { text, .. } = &mut event {
        *text = text.to_uppercase();
    }
    Ok(Flow::Pass(event))
}

fn hold_all(event: Event, held: &mut Vec<Event>) -> Result<Flow, Error> {
    held.push(event);
    Ok(Flow::Hold)
}

fn in_threes(event: Event, held: &mut Vec<Event>) -> Result<Flow, Error> {
    held.push(event);
    Ok(if held.len() == 3 { Flow::Release(std::mem::take(held)) } else { Flow::Hold })
}

/// Passes the prompt's event and two tokens.
fn end_early(event: Event, seen: &mut Vec<Event>) -> Result<Flow, Error> {
    seen.push(event.clone());
    Ok(if seen.len() > 3 { Flow::End(FinishReason::ContentFilter) } else { Flow::Pass(event) })
}

/// A word for each event that the caller gets. `Done` has the output tokens that were counted.
async fn transcript(policies: Vec<Arc<dyn Policy>>, request: Request) -> String {
    let events = serve(&PolicyChain(policies), request, &mut RequestContext::default()).await.unwrap();
    let words = events.map(|metered| match metered {
        Ok(metered) => match metered.event {
            Event::Text { text, .. } => text,
            Event::Finished { choice, reason } => format!("{choice}:{reason:?}"),
            Event::Done => format!("done:{}", metered.usage.output_tokens),
            _ => "prompt".to_owned(),
        },
        Err(error) => format!("error:{:?}", error.kind),
    });
    words.collect::<Vec<_>>().await.join(" ")
}

#[tokio::test]
async fn a_policy_changes_events() {
    assert_eq!(transcript(vec![guard(shout)], request(5, 2)).await, "prompt X X 0:Stop done:2");
}

#[tokio::test]
async fn held_events_keep_their_order_and_pass_the_filters_nearer_the_caller() {
    for holder in [hold_all as Rule, in_threes] {
        let policies = vec![guard(shout), guard(in_threes), guard(holder)];
        assert_eq!(transcript(policies, request(5, 3)).await, "prompt X X X 0:Stop done:3");
    }
}

#[tokio::test]
async fn a_policy_ends_every_open_choice_with_its_own_reason() {
    let ended = transcript(vec![guard(end_early)], Request { n: 2, ..request(5, 9) }).await;
    assert_eq!(ended, "prompt x x 0:ContentFilter 1:ContentFilter done:2");
}

#[tokio::test]
async fn an_end_keeps_what_had_passed_and_drops_what_had_not() {
    for rules in [[hold_all as Rule, end_early], [end_early, hold_all]] {
        let ended = transcript(rules.map(guard).into(), request(5, 9)).await;
        assert_eq!(ended, "prompt x x 0:ContentFilter done:2");
    }
}

#[tokio::test]
async fn a_policy_ends_a_reply_with_its_own_error_and_nothing_held_gets_out() {
    let forbid: Rule = |event, _| match event {
        Event::Finished { .. } => Err(Error::new(ErrorKind::Forbidden, "not that")),
        event => Ok(Flow::Pass(event)),
    };
    assert_eq!(transcript(vec![guard(hold_all), guard(forbid)], request(5, 2)).await, "error:Forbidden");
}

#[tokio::test]
async fn a_budget_holds_on_either_side_of_a_filter_that_holds_events_and_the_ledger_has_only_what_passed() {
    for holds_first in [true, false] {
        let budget = Budget { tokens_per_day: Some(8), ..Budget::default() };
        let replica = Replica::new(&Stores::memory(), Tenant { budget, ..Tenant::default() }).await;
        let mut policies = replica.chain.0.clone();
        policies.insert(if holds_first { policies.len() } else { 0 }, guard(hold_all));
        assert_eq!(transcript(policies, request(5, 9)).await, "prompt x x x 0:Length done:3");
        assert_eq!(replica.totals().await[..4], [1, 5, 0, 3]);
    }
}
