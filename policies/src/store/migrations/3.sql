-- The release before goes on writing `requests`, `totals` and `refusals` during an upgrade, and names no columns.
-- So the wider rows go to new tables, and two views show the old and the new together.
CREATE TABLE roundhouse_records (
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
    backend_cost BIGINT,
    status BIGINT,
    error_code TEXT,
    client_request_id TEXT,
    queue_ms BIGINT,
    prepare_ms BIGINT,
    replica TEXT,
    failures TEXT,
    PRIMARY KEY (time, request_id)
) /* clustered */;

CREATE INDEX roundhouse_records_by_client_id ON roundhouse_records (client_request_id, time)
WHERE client_request_id IS NOT NULL;

CREATE TABLE roundhouse_rejections (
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
    backend_cost BIGINT,
    status BIGINT,
    error_code TEXT,
    client_request_id TEXT,
    queue_ms BIGINT,
    prepare_ms BIGINT,
    replica TEXT,
    failures TEXT,
    PRIMARY KEY (time, request_id)
) /* clustered */;

-- An older id does not tell its time.
CREATE INDEX roundhouse_requests_by_id ON roundhouse_requests (request_id);

CREATE VIEW roundhouse_all_records AS
SELECT time, request_id, tenant, key, end_user, model, backend, prompt_tokens, cached_tokens, output_tokens, cost,
    first_token_ms, duration_ms, outcome,
    backend_cost, status, error_code, client_request_id, queue_ms, prepare_ms, replica, failures
FROM roundhouse_records
UNION ALL
SELECT time, request_id, tenant, key, end_user, model, backend, prompt_tokens, cached_tokens, output_tokens, cost,
    first_token_ms, duration_ms, outcome,
    CAST(NULL AS BIGINT), CAST(NULL AS BIGINT), CAST(NULL AS TEXT), CAST(NULL AS TEXT),
    CAST(NULL AS BIGINT), CAST(NULL AS BIGINT), CAST(NULL AS TEXT), CAST(NULL AS TEXT)
FROM roundhouse_requests;

CREATE TABLE roundhouse_sums (
    grain BIGINT NOT NULL,
    day BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    end_user TEXT NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL,
    backend TEXT NOT NULL,
    requests BIGINT NOT NULL,
    prompt_tokens BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost BIGINT NOT NULL,
    refused BIGINT NOT NULL,
    backend_cost BIGINT NOT NULL,
    PRIMARY KEY (grain, day, tenant, end_user, key, model, backend)
) /* clustered */;

-- The old refusals have the grain -1, and belong to every grain that has no end user.
CREATE VIEW roundhouse_all_sums AS
SELECT grain, day, tenant, end_user, key, model, backend,
    requests, prompt_tokens, cached_tokens, output_tokens, cost, refused, backend_cost
FROM roundhouse_sums
UNION ALL
SELECT grain, day, tenant, CAST('' AS TEXT), key, model, CAST('' AS TEXT),
    requests, prompt_tokens, cached_tokens, output_tokens, cost, CAST(0 AS BIGINT), CAST(0 AS BIGINT)
FROM roundhouse_totals
UNION ALL
SELECT CAST(6 AS BIGINT), day, tenant, CAST('' AS TEXT), key, model, CAST('' AS TEXT),
    requests, prompt_tokens, cached_tokens, output_tokens, cost, CAST(0 AS BIGINT), CAST(0 AS BIGINT)
FROM roundhouse_totals WHERE grain = 1
UNION ALL
SELECT CAST(-1 AS BIGINT), day, tenant, CAST('' AS TEXT), key, model, CAST('' AS TEXT),
    CAST(0 AS BIGINT), CAST(0 AS BIGINT), CAST(0 AS BIGINT), CAST(0 AS BIGINT), CAST(0 AS BIGINT), refused,
    CAST(0 AS BIGINT)
FROM roundhouse_refusals;

ALTER TABLE roundhouse_keys ADD COLUMN tokens_per_day BIGINT;
ALTER TABLE roundhouse_keys ADD COLUMN tokens_per_month BIGINT;
ALTER TABLE roundhouse_keys ADD COLUMN cost_per_day BIGINT;
ALTER TABLE roundhouse_keys ADD COLUMN cost_per_month BIGINT;
ALTER TABLE roundhouse_keys ADD COLUMN models TEXT;
ALTER TABLE roundhouse_keys ADD COLUMN owner TEXT;
ALTER TABLE roundhouse_keys ADD COLUMN owner_name TEXT;
CREATE INDEX roundhouse_keys_by_tenant ON roundhouse_keys (tenant, owner);

CREATE TABLE roundhouse_tenants (
    name TEXT PRIMARY KEY,
    settings TEXT NOT NULL,
    removed BIGINT,
    revision BIGINT NOT NULL UNIQUE
);

CREATE TABLE roundhouse_audit (
    time BIGINT NOT NULL,
    line TEXT NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    tenant TEXT,
    subject TEXT NOT NULL,
    result TEXT NOT NULL,
    changes TEXT,
    peer TEXT,
    request_id TEXT,
    PRIMARY KEY (time, line)
) /* clustered */;

CREATE TABLE roundhouse_sessions (
    digest TEXT PRIMARY KEY,
    subject TEXT NOT NULL,
    name TEXT NOT NULL,
    claim TEXT NOT NULL,
    expires BIGINT NOT NULL
);

CREATE TABLE roundhouse_alerts (
    id TEXT PRIMARY KEY,
    time BIGINT NOT NULL,
    body TEXT NOT NULL,
    tries BIGINT NOT NULL,
    next_try BIGINT,
    seen BIGINT
);

CREATE INDEX roundhouse_alerts_unsent ON roundhouse_alerts (next_try) WHERE next_try IS NOT NULL;
CREATE INDEX roundhouse_alerts_lasting ON roundhouse_alerts (seen) WHERE seen IS NOT NULL
