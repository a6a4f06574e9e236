//! Compiles a request's grammar into a guide for the engine. Compiling can take seconds, so it runs on
//! threads of its own, and the results are cached.

mod guide;
mod limits;
mod schema;
#[cfg(test)]
mod tests;
mod tokens;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use roundhouse_api::work::{self, Effort};
use roundhouse_api::{Constraint, Error, ErrorKind, Grammar, SharedLimit, Vocabulary};
use roundhouse_engine::Guide;
use tokio::sync::{OnceCell, oneshot};

use self::guide::{Compiler, GrammarCursor};
use self::tokens::Tokens;

/// The total size of the sources of the cached grammars. Each counts as at least `LEAST_BYTES`.
const CACHE_BYTES: usize = 4 << 20;
const LEAST_BYTES: usize = 32 << 10;
/// Compilations at once. The callers of one cache salt have one of them.
const COMPILATIONS: usize = 2;
/// The compiler recurses over a schema's levels and properties.
const STACK_BYTES: usize = 64 << 20;

/// A grammar's start, or why it has none.
type Compiled = Arc<OnceCell<Result<GrammarCursor, String>>>;

/// One engine's grammar compilers and their caches.
pub(crate) struct Grammars {
    /// The model's rows of logits, which may be more than its tokenizer has.
    rows: usize,
    /// One for each tokenizer that this engine is used with.
    tokenizer_caches: Mutex<Vec<Arc<TokenizerCache>>>,
    compilations: SharedLimit,
}

/// The compiler for one tokenizer, and the grammars that it has compiled.
struct TokenizerCache {
    vocabulary: Weak<dyn Vocabulary>,
    compiler: OnceLock<Result<Compiler, String>>,
    /// The compiled grammars, each with its key and size, the least recently used first.
    cache: Mutex<VecDeque<(blake3::Hash, usize, Compiled)>>,
}

/// Refuses what is quickly seen not to compile.
pub(crate) fn check(constraint: &Constraint) -> Result<(), Error> {
    let Grammar::Schema(schema) = &*constraint.grammar else { return Ok(()) };
    schema::check_cost(schema).map_err(|cause| refusal(constraint, &cause))
}

fn refusal(constraint: &Constraint, cause: &str) -> Error {
    Error::unsupported(constraint.param, format!("this grammar cannot be enforced: {cause:.500}"))
}

fn failure() -> Error {
    Error::new(ErrorKind::Internal, "the grammar's compiler could not run")
}

impl Grammars {
    pub(crate) fn new(rows: usize) -> Self {
        Self { rows, tokenizer_caches: Mutex::default(), compilations: SharedLimit::new(1, COMPILATIONS) }
    }

    /// Callers with different salts cannot tell by the time taken what the other has compiled.
    pub(crate) async fn guide(
        &self,
        constraint: &Constraint,
        salt: Arc<str>,
    ) -> Result<Box<dyn Guide>, Error> {
        let vocabulary = constraint.vocabulary.clone();
        let vocabulary = vocabulary.ok_or_else(|| refusal(constraint, "the model has no tokenizer"))?;
        let tokenizer_cache = self.tokenizer_cache(&vocabulary);
        let grammar = constraint.grammar.clone();
        let key_salt = salt.clone();
        let find = move || Ok((tokenizer_cache.entry(&grammar, &key_salt), tokenizer_cache, grammar));
        let (compiled, tokenizer_cache, grammar) = work::run(&salt, Effort::Light, find).await?;

        let rows = self.rows;
        let compile = move || {
            let compiler =
                tokenizer_cache.compiler.get_or_init(|| Compiler::new(Tokens::new(&vocabulary, rows)));
            compiler.as_ref()?.compile(&grammar)
        };
        compiled.get_or_try_init(|| self.on_compiler_thread(&salt, compile)).await?;
        let copy = move || {
            let start = compiled.get().ok_or_else(failure)?;
            Ok(start.as_ref().map(GrammarCursor::deep_clone).map_err(String::clone))
        };
        match work::run(&salt, Effort::Light, copy).await? {
            Ok(start) => Ok(Box::new(start)),
            Err(cause) => Err(refusal(constraint, &cause)),
        }
    }

    fn tokenizer_cache(&self, vocabulary: &Arc<dyn Vocabulary>) -> Arc<TokenizerCache> {
        let mut tokenizer_caches = self.tokenizer_caches.lock().unwrap_or_else(PoisonError::into_inner);
        let vocabulary = Arc::downgrade(vocabulary);
        tokenizer_caches.retain(|tokenizer_cache| tokenizer_cache.vocabulary.strong_count() > 0);
        tokenizer_caches
            .iter()
            .find(|tokenizer_cache| tokenizer_cache.vocabulary.ptr_eq(&vocabulary))
            .cloned()
            .unwrap_or_else(|| {
                let tokenizer_cache = Arc::new(TokenizerCache {
                    vocabulary,
                    compiler: OnceLock::new(),
                    cache: Mutex::default(),
                });
                tokenizer_caches.push(tokenizer_cache.clone());
                tokenizer_cache
            })
    }

    /// The thread keeps its turn until it ends, even if the caller has left.
    async fn on_compiler_thread<T: Send + 'static>(
        &self,
        salt: &Arc<str>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let permit = self.compilations.acquire(salt, 1).await;
        let (sender, receiver) = oneshot::channel();
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        let run = move || {
            let outcome = work();
            drop(permit);
            drop(sender.send(outcome));
        };
        thread.spawn(run).map_err(|_| failure())?;
        receiver.await.map_err(|_| failure())
    }
}

impl TokenizerCache {
    fn entry(&self, grammar: &Grammar, salt: &str) -> Compiled {
        // As text, because the order of a schema's properties counts here and not in its equality.
        let source = match grammar {
            Grammar::Schema(schema) => format!("{salt:?} {schema}"),
            other => format!("{salt:?} {other:?}"),
        };
        let key = blake3::hash(source.as_bytes());
        let size = source.len().clamp(LEAST_BYTES, CACHE_BYTES);
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let found = cache.iter().position(|(other, ..)| *other == key).and_then(|index| cache.remove(index));
        let compiled = found.map_or_else(Compiled::default, |(.., compiled)| compiled);
        cache.push_back((key, size, compiled.clone()));
        while cache.iter().map(|(_, size, _)| size).sum::<usize>() > CACHE_BYTES {
            cache.pop_front();
        }
        compiled
    }
}
