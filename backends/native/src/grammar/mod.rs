//! From a request's grammar to a guide for the engine: compiled once, and on threads of its own.

mod guide;
mod reins;
mod schema;
#[cfg(test)]
mod tests;
mod tokens;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use roundhouse_api::{Constraint, Error, ErrorKind, Grammar, Vocabulary};
use roundhouse_engine::Guide;
use tokio::sync::{OnceCell, Semaphore, oneshot};

use self::guide::{Compiler, Place};
use self::tokens::Tokens;

/// Of the sources of the grammars that are kept. Each counts as at least `LEAST_BYTES`.
const CACHE_BYTES: usize = 4 << 20;
const LEAST_BYTES: usize = 32 << 10;
const COMPILATIONS: usize = 2;
/// The compiler recurses over a schema's levels and properties.
const STACK_BYTES: usize = 64 << 20;

/// A grammar's start, or why it has none.
type Compiled = Arc<OnceCell<Result<Place, String>>>;

pub(crate) struct Grammars {
    /// The model's rows of logits, which may be more than its tokenizer has.
    rows: usize,
    /// One for each tokenizer that this engine is used with.
    lexicons: Mutex<Vec<Arc<Lexicon>>>,
    turns: Arc<Semaphore>,
}

struct Lexicon {
    vocabulary: Weak<dyn Vocabulary>,
    compiler: OnceLock<Result<Compiler, String>>,
    /// Each with its key and size, the least recently used first.
    cache: Mutex<VecDeque<(blake3::Hash, usize, Compiled)>>,
}

/// Refuses what is quickly seen not to compile.
pub(crate) fn check(constraint: &Constraint) -> Result<(), Error> {
    let Grammar::Schema(schema) = &*constraint.grammar else { return Ok(()) };
    schema::survey(schema).map_err(|cause| refusal(constraint, &cause))
}

fn refusal(constraint: &Constraint, cause: &str) -> Error {
    Error::unsupported(constraint.param, format!("this grammar cannot be enforced: {cause:.500}"))
}

fn failure() -> Error {
    Error::new(ErrorKind::Internal, "the grammar's compiler could not run")
}

impl Grammars {
    pub(crate) fn new(rows: usize) -> Self {
        Self { rows, lexicons: Mutex::default(), turns: Arc::new(Semaphore::new(COMPILATIONS)) }
    }

    /// Callers with different salts cannot tell by the time taken what the other has compiled.
    pub(crate) async fn guide(
        &self,
        constraint: &Constraint,
        salt: Arc<str>,
    ) -> Result<Box<dyn Guide>, Error> {
        let vocabulary = constraint.vocabulary.clone();
        let vocabulary = vocabulary.ok_or_else(|| refusal(constraint, "the model has no tokenizer"))?;
        let (lexicon, grammar) = (self.lexicon(&vocabulary), constraint.grammar.clone());
        let finding = tokio::task::spawn_blocking(move || (lexicon.entry(&grammar, &salt), lexicon, grammar));
        let (compiled, lexicon, grammar) = finding.await.map_err(|_| failure())?;

        let rows = self.rows;
        let compile = move || {
            let compiler = lexicon.compiler.get_or_init(|| Compiler::new(Tokens::new(&vocabulary, rows)));
            compiler.as_ref()?.compile(&grammar)
        };
        compiled.get_or_try_init(|| self.in_turn(compile)).await?;
        let copying = tokio::task::spawn_blocking(move || {
            compiled.get().map(|start| start.as_ref().map(Place::apart).map_err(String::clone))
        });
        match copying.await.ok().flatten().ok_or_else(failure)? {
            Ok(start) => Ok(Box::new(start)),
            Err(cause) => Err(refusal(constraint, &cause)),
        }
    }

    fn lexicon(&self, vocabulary: &Arc<dyn Vocabulary>) -> Arc<Lexicon> {
        let mut lexicons = self.lexicons.lock().unwrap_or_else(PoisonError::into_inner);
        let vocabulary = Arc::downgrade(vocabulary);
        lexicons.retain(|lexicon| lexicon.vocabulary.strong_count() > 0);
        lexicons.iter().find(|lexicon| lexicon.vocabulary.ptr_eq(&vocabulary)).cloned().unwrap_or_else(|| {
            let lexicon =
                Arc::new(Lexicon { vocabulary, compiler: OnceLock::new(), cache: Mutex::default() });
            lexicons.push(lexicon.clone());
            lexicon
        })
    }

    /// The thread keeps its turn until it ends, even if the caller has left.
    async fn in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let turn = self.turns.clone().acquire_owned().await.map_err(|_| failure())?;
        let (sender, receiver) = oneshot::channel();
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        let run = move || {
            let outcome = work();
            drop(turn);
            drop(sender.send(outcome));
        };
        thread.spawn(run).map_err(|_| failure())?;
        receiver.await.map_err(|_| failure())
    }
}

impl Lexicon {
    fn entry(&self, grammar: &Grammar, salt: &str) -> Compiled {
        // As text, because the order of a schema's properties counts here and not in its equality.
        let source = match grammar {
            Grammar::Schema(schema) => format!("{salt:?} {schema}"),
            other => format!("{salt:?} {other:?}"),
        };
        let (key, size) = (blake3::hash(source.as_bytes()), source.len().clamp(LEAST_BYTES, CACHE_BYTES));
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
