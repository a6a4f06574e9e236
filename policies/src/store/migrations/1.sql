CREATE TABLE roundhouse_keys (
    id TEXT PRIMARY KEY,
    digest TEXT NOT NULL,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    created BIGINT NOT NULL,
    expires BIGINT,
    revoked BIGINT,
    requests_per_minute BIGINT,
    tokens_per_minute BIGINT,
    max_concurrent BIGINT,
    revision BIGINT NOT NULL UNIQUE
);

CREATE TABLE roundhouse_requests (
    time BIGINT NOT NULL,
    request_id TEXT NOT NULL,
    tenant TEXT NOT NULL,
    key TEXT NOT NULL,
    end_user TEXT,
    model TEXT NOT NULL,
    backend TEXT,
    prompt_tokens BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost BIGINT NOT NULL,
    first_token_ms BIGINT,
    duration_ms BIGINT NOT NULL,
    outcome TEXT NOT NULL,
    PRIMARY KEY (time, request_id)
) /* clustered */;

CREATE TABLE roundhouse_totals (
    grain BIGINT NOT NULL,
    day BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL,
    requests BIGINT NOT NULL,
    prompt_tokens BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost BIGINT NOT NULL,
    PRIMARY KEY (grain, day, tenant, key, model)
) /* clustered */;

CREATE TABLE roundhouse_spending (
    tenant TEXT NOT NULL,
    day BIGINT NOT NULL,
    process TEXT NOT NULL,
    tokens BIGINT NOT NULL,
    cost BIGINT NOT NULL,
    PRIMARY KEY (tenant, day, process)
) /* clustered */;

CREATE TABLE roundhouse_batches (
    process TEXT PRIMARY KEY,
    batch BIGINT NOT NULL,
    day BIGINT NOT NULL
)
