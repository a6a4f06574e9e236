// An OpenID Connect provider for the tests: the certified `oidc-provider` library, with a plain page to sign in on.
// Its arguments are the redirect URLs. It prints its own URL, and takes any password.

const { createServer } = require("node:http");
const { text } = require("node:stream/consumers");
const { pathToFileURL } = require("node:url");

const GROUPS = {
  olga: ["platform"],
  lead: ["search:admin"],
  ann: ["staff", "search"],
  bo: ["search", "ads"],
  guest: ["staff"],
};
const PAGE = `<!doctype html><link rel="icon" href="data:,"><form method="post">
  <input name="login" aria-label="Login"><button>Continue</button><button name="deny" value="1">Deny</button></form>`;

async function interact(provider, request, response) {
  if (request.method === "GET") return response.setHeader("content-type", "text/html").end(PAGE);
  const form = new URLSearchParams(await text(request));
  if (form.has("deny")) return provider.interactionFinished(request, response, { error: "access_denied" });
  const { params } = await provider.interactionDetails(request, response);
  const accountId = `id-${form.get("login")}`;
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const server = createServer().listen(0, "127.0.0.1", async () => {
  const { default: Provider } = await import(pathToFileURL(require.resolve("oidc-provider")));
  // Under another name than the gateway's, so that the way back is one between sites, as it is in production.
  const issuer = `http://localhost:${server.address().port}`;
  const redirect_uris = process.argv.slice(2);
  const provider = new Provider(issuer, {
    clients: [
      { client_id: "dashboard", client_secret: "a secret: +/%", redirect_uris },
      { client_id: "public", token_endpoint_auth_method: "none", redirect_uris },
    ],
    pkce: { required: () => true },
    claims: { email: ["email"], profile: ["name"], groups: ["groups"] },
    // By the standard, these claims come from the userinfo endpoint. Many providers put them in the ID token.
    conformIdTokenClaims: !process.env.CLAIMS_IN_ID_TOKEN,
    features: { devInteractions: { enabled: false } },
    findAccount(_, sub) {
      const login = sub.slice("id-".length);
      return { accountId: sub, claims: () => ({ sub, email: `${login}@example.com`, groups: GROUPS[login] }) };
    },
  });
  const serve = provider.callback();
  server.on("request", (request, response) =>
    request.url.startsWith("/interaction/") ? interact(provider, request, response) : serve(request, response),
  );
  console.log(`issuer ${issuer}`);
});
