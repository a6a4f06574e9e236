//! The way of a request, in order. Each stage is one call below, under a comment with its name.
//!
//! ```text
//!                                                                       ┌──────────────── retry ───────────────┐
//! head ─ identity ─ suspension ─ decode ─ access ─ policies ─ memory ─ prepare ─ reserve ─ admit ─ dispatch ─ backend
//! bytes <─────────────────────── encode <────────────────── filter and meter <── continuation <── events <─────┘
//! ```
//!
//! Cheap refusals come first: a bad key before the body is read, a spent rate before tokenizing. What a
//! stage learns goes forward in its return value or in the [`RequestContext`], and back in the events.

use std::sync::Arc;
use std::time::Instant;

use async_stream::try_stream;
use futures::StreamExt;
use roundhouse_api::{
    Caller, Delays, Error, ErrorKind, Event, Events, MeteredEvents, Reply, Request, RequestContext,
    RequestId, RequestKind, SharedPermit, Trace,
};
use roundhouse_policies::{OrderKind, Permits, PolicyChain, Rejection};
use roundhouse_protocols::{
    DecodeContext, Encoder, PostRoute, ProtocolSettings, ReplyMetadata, Response, header_text,
    resolve_model_name,
};
use roundhouse_router::{Accepted, AttemptError, Dispatcher, Route, Trials};

use crate::bodies::Bodies;
use crate::catalog::{CallerCatalog, served_model};
use crate::credentials::Credentials;
use crate::gateway::Gateway;
use crate::inflight::InflightRequest;
use crate::telemetry::Telemetry;
use crate::telemetry::capture::Traffic;
use crate::{App, PolicyState};

/// The stages that need only a request's head. The body is read after them. A refusal comes with the caller, if
/// that is known by then.
pub(crate) async fn identify(
    app: &App,
    credentials: Credentials<'_>,
) -> Result<Caller, (Error, Option<Caller>)> {
    // Identity: find the tenant that the key stands for.
    let caller = app.policy_state.identity.caller(credentials.key).await.map_err(|error| (error, None))?;
    if credentials.key.is_none() && !app.policy_state.rules.is_open() {
        credentials.check_anonymous_use().map_err(|error| (error, None))?;
    }
    // Suspension: refuse a tenant that the operator has suspended.
    if app.policy_state.orders.is_on(OrderKind::Suspend, &caller.tenant) {
        return Err((
            Error::new(ErrorKind::Forbidden, "the operator has suspended this tenant"),
            Some(caller),
        ));
    }
    Ok(caller)
}

/// The policies. A request passes them from top to bottom, and its events from bottom to top.
pub(crate) fn policies(state: &PolicyState, telemetry: &Telemetry) -> PolicyChain {
    PolicyChain(vec![
        // Make a span of the request, if it is traced.
        telemetry.traces.clone(),
        // Count it, however it ends: by tenant, by backend, and under the names that TGI had.
        telemetry.tenants.clone(),
        telemetry.requests.clone(),
        telemetry.tgi.clone(),
        // Remember it if a limit refuses it, for the dashboard.
        telemetry.refusals.clone(),
        // Record what it used, what that cost, and what happened to it.
        state.ledger.clone(),
        // Enforce the concurrency limits and the request and token rates: the tenant's, and those inside it.
        state.rate_limiter.clone(),
        // Pass on only the tokens that the budgets cover.
        state.budgets.clone(),
    ])
}

/// A request whose body has been read.
pub(crate) struct Incoming<'a> {
    pub(crate) route: PostRoute,
    pub(crate) id: &'a str,
    pub(crate) client_request_id: Option<String>,
    pub(crate) trace: Option<Arc<Trace>>,
    pub(crate) traffic: Traffic,
    /// The backend that the operator is trying. The operator is no tenant, so no policy applies.
    pub(crate) pinned_backend: Option<String>,
    pub(crate) body: Vec<u8>,
    pub(crate) bodies: &'a Bodies,
    pub(crate) body_permit: SharedPermit,
}

/// Runs the remaining stages, and adds what they learned to the headers of the reply or the refusal.
pub(crate) async fn serve(
    gateway: &Gateway,
    settings: &ProtocolSettings,
    caller: &Caller,
    mut incoming: Incoming<'_>,
) -> Response {
    let mut decoding = DecodeContext::new(settings, incoming.route.family());
    let id = incoming.id;
    let mut context = RequestContext {
        began: RequestId::parse(id).map(RequestId::time),
        route: incoming.route.path(),
        client_request_id: incoming.client_request_id.take(),
        pinned_backend: incoming.pinned_backend.take(),
        ..RequestContext::default()
    };
    let outcome = decode_to_encode(gateway, caller, incoming, &mut decoding, &mut context).await;
    if let Err(error) = &outcome
        && context.story.is_none()
        && context.pinned_backend.is_none()
    {
        let client_request_id = context.client_request_id.as_deref();
        gateway.shared.ledger.reject(Rejection {
            id,
            client_request_id,
            route: context.route,
            caller: Some(caller),
            error,
        });
    }
    let mut response = outcome.unwrap_or_else(|error| decoding.family.refusal(&error));
    if let Some(ignored) = decoding.ignored_header() {
        gateway.shared.telemetry.requests.ignored_fields.inc();
        response = response.with("x-roundhouse-ignored", ignored);
    }
    response.with_limit_status(context.limit_status)
}

async fn decode_to_encode(
    gateway: &Gateway,
    caller: &Caller,
    incoming: Incoming<'_>,
    decoding: &mut DecodeContext<'_>,
    context: &mut RequestContext,
) -> Result<Response, Error> {
    let Incoming { route, id, trace, traffic, body, bodies, body_permit, .. } = incoming;
    let telemetry = &gateway.shared.telemetry;
    let sample = telemetry.captures.sample(route, traffic, &caller.tenant, &body);
    let began = Instant::now();

    // Decode: turn the body into the one request type, and choose the encoder of its reply.
    let decoded = bodies.decode(&caller.tenant, body.len(), || route.decode(body, decoding)).await;
    let (request, encoder) = decoded.inspect_err(|_| telemetry.tgi.count_invalid())?;
    let mut request = Request { id: id.to_owned(), caller: caller.clone(), trace, ..request };
    context.is_streamed = matches!(encoder, Encoder::Stream(_));

    // Access: settle which model the request means, and that its caller may use it.
    let model_route = access(gateway, caller, &mut request, context)?;
    let model = served_model(model_route.clone());
    decoding.apply(&*model, &mut request)?;
    let mut metadata = ReplyMetadata::new(&request, model, began);
    if let Encoder::Immediate(answer) = encoder {
        return Ok(answer(&metadata));
    }

    let reply = policies_to_meter(gateway, model_route, request, bodies, body_permit, context).await?;
    if let Some(sample) = sample {
        telemetry.captures.keep(sample, id, route.path(), &metadata.model);
    }

    // Encode: write the events as the API's stream, or fold them into one body.
    metadata.delays = reply.delays;
    let encoded = encoder.encode(metadata, reply.events).await;
    let response = encoded.unwrap_or_else(|error| decoding.family.refusal(&error));
    Ok(response.with("x-roundhouse-backend", header_text(&reply.backend)))
}

fn access(
    gateway: &Gateway,
    caller: &Caller,
    request: &mut Request,
    context: &mut RequestContext,
) -> Result<Arc<Route>, Error> {
    let routes = &gateway.router.routes;
    if let Some(backend) = &context.pinned_backend {
        let route = routes.get(&request.model).filter(|route| route.uses(backend)).cloned();
        return route.ok_or_else(|| Error::invalid("model", format!("must be one that uses `{backend}`")));
    }
    resolve_model_name(&CallerCatalog { gateway, caller }, request)?;
    if let Some(model) = gateway.aliases.get(&request.model) {
        request.model = model.clone();
    }
    request.end_user.take_if(|name| name.is_empty());
    let end_user = request.end_user.as_deref();
    gateway.access.check(caller, end_user, &request.model)?;
    context.barred_backends = gateway.access.barred_fallbacks(caller, end_user, &request.model)?;
    Ok(routes[&request.model].clone())
}

/// A reply whose events have passed the policies.
struct MeteredReply {
    backend: Arc<str>,
    delays: Delays,
    events: MeteredEvents,
}

async fn policies_to_meter(
    gateway: &Gateway,
    route: Arc<Route>,
    mut request: Request,
    bodies: &Bodies,
    body_permit: SharedPermit,
    context: &mut RequestContext,
) -> Result<MeteredReply, Error> {
    // Policies: each may refuse the request, or hold a permit for as long as it runs.
    let mut permits = match context.pinned_backend {
        Some(_) => Permits::none(),
        None => gateway.policies.admit(&mut request, context).await?,
    };

    // Memory: take the room that the request will need, before its grammars are compiled.
    let memory = match bodies.hold(&request) {
        Ok(memory) => memory,
        Err(error) => {
            permits.end(Some(&error)).await;
            return Err(error);
        }
    };

    // From here on, the operator can see the request and cancel it.
    let listing = gateway.shared.inflight.track(&request);
    let inflight = listing.request().clone();
    let started =
        Box::pin(start_reply(gateway, route, request, body_permit, &mut permits, context, &inflight));
    let Reply { backend, events, delays } = match inflight.unless_cancelled(started).await {
        Ok(reply) => reply,
        Err(error) => {
            drop(listing);
            permits.end(Some(&error)).await;
            return Err(error);
        }
    };
    let events = listing.until_cancelled(events);

    // Filter and meter: the policies pass, change, hold back or end the events. What passes is the usage.
    let events = permits.meter(Reply { backend: backend.clone(), events, delays });
    let events = events.inspect(move |_| {
        let _held_as_long_as_the_events = &memory;
    });
    Ok(MeteredReply { backend, delays, events: inflight.hand_over(Box::pin(events)) })
}

/// Returns once an engine has accepted the request, so that a refusal is never sent as a 200.
async fn start_reply(
    gateway: &Gateway,
    route: Arc<Route>,
    request: Request,
    body_permit: SharedPermit,
    permits: &mut Permits,
    context: &mut RequestContext,
    inflight: &Arc<InflightRequest>,
) -> Result<Reply, Error> {
    if let RequestKind::Tokenize { .. } = request.kind {
        return route.tokenize(request).await;
    }
    let mut dispatcher = Dispatcher::new(gateway.router.clone(), route, request, context);
    let accepted = retry(&mut dispatcher, Some(body_permit), permits, context, inflight).await?;
    let backend = accepted.backend();
    let delays = dispatcher.delays();
    let trials = Trials::start(&dispatcher, &accepted);
    let events = trials.watch(events(dispatcher, accepted, inflight.clone()));
    Ok(Reply { backend, events, delays })
}

/// Retry: make attempts until one is accepted, or the dispatcher gives up.
async fn retry(
    dispatcher: &mut Dispatcher,
    mut body_permit: Option<SharedPermit>,
    permits: &mut Permits,
    context: &mut RequestContext,
    inflight: &InflightRequest,
) -> Result<Accepted, Error> {
    loop {
        match attempt(dispatcher, body_permit.take(), permits, context, inflight).await {
            Ok(accepted) => return Ok(accepted),
            Err(AttemptError::Retry) => {}
            Err(AttemptError::Fail(error)) => return Err(dispatcher.final_error(error)),
        }
    }
}

async fn attempt(
    dispatcher: &mut Dispatcher,
    body_permit: Option<SharedPermit>,
    permits: &mut Permits,
    context: &mut RequestContext,
    inflight: &InflightRequest,
) -> Result<Accepted, AttemptError> {
    // Prepare: find the endpoints that can do all that is asked, and render and tokenize for them.
    let prepared = dispatcher.prepare().await?;
    drop(body_permit);
    // Reserve: now that the tokens are counted, take them from the tenant's rates and budgets.
    permits.reserve(prepared.size(), context).await?;
    // Admit: wait in the fair queue until a slot is free, and let the balancer pick the endpoint.
    let admitted = dispatcher.admit(prepared, context).await?;
    inflight.set_backend(admitted.backend());
    // Dispatch: send the request to that engine.
    permits.dispatched(dispatcher.first_prompts(&admitted));
    dispatcher.dispatch(admitted).await.inspect_err(|_| permits.undispatched())
}

fn events(mut dispatcher: Dispatcher, mut accepted: Accepted, inflight: Arc<InflightRequest>) -> Events {
    Box::pin(try_stream! {
        loop {
            // Events: `adapt` turns the engine's tokens into text, stops and tool calls.
            match dispatcher.next_event(&mut accepted).await {
                Ok(Event::Done) => break,
                Ok(event) => yield event,
                // Continuation: another engine goes on with the reply, under the reservations that it has.
                Err(error) => {
                    dispatcher.begin_continuation(accepted, error)?;
                    let mut permits = Permits::none();
                    let mut context = RequestContext::default();
                    accepted = Box::pin(retry(&mut dispatcher, None, &mut permits, &mut context, &inflight)).await?;
                }
            }
        }
        yield Event::Done;
    })
}
