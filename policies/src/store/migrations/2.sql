CREATE TABLE roundhouse_orders (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (kind, name)
);

CREATE TABLE roundhouse_refusals (
    day BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL,
    refused BIGINT NOT NULL,
    PRIMARY KEY (day, tenant, key, model)
) /* clustered */;

INSERT INTO roundhouse_refusals
SELECT time / 86400000, tenant, key, model, count(*) FROM roundhouse_requests
WHERE backend IS NULL AND outcome IN ('limited', 'refused', 'failed')
GROUP BY time / 86400000, tenant, key, model
