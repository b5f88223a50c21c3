//! Finds each page its cheapest form: nothing, a page that is stored already, a patch, or itself.
//!
//! A patch is always against a plain page, so a read never walks a chain.

use std::collections::HashMap;

use super::packer::Packer;
use crate::keys::KeyId;
use crate::parallel;
use crate::store::dedup::Dedup;
use crate::store::format::frame::{Effort, Location, compress};
use crate::store::format::node::Entry;
use crate::store::format::pack::{FrameKind, PackInfo, PageHash, hash_page};
use crate::store::format::patch;
use crate::store::tree::TreeReader;
use crate::store::{PAGE_SIZE, PackId, Page, Store, StoreError};

/// How many pages are worth a thread.
pub const GRAIN: usize = 64;

/// A patch this small is taken without seeing how well the page compresses alone.
const TINY_PATCH: usize = 192;

static ZERO: Page = [0; PAGE_SIZE];

/// A page on its way into the store.
pub struct Incoming<'a> {
    pub bytes: &'a Page,
    /// `None` for a zero page.
    pub hash: Option<PageHash>,
    /// What the base has in its place.
    pub old: Option<Entry>,
}

impl<'a> Incoming<'a> {
    pub fn new(bytes: &'a Page, old: Option<Entry>) -> Self {
        let hash = (*bytes != ZERO).then(|| hash_page(bytes));
        Self { bytes, hash, old }
    }
}

enum Form {
    Settled(Option<Entry>),
    /// The same as the page at this position of the batch.
    Repeat(usize),
    Patch(Location, Vec<u8>),
    Plain,
}

pub struct PageWriter<'a> {
    store: &'a Store,
    base: TreeReader<'a>,
    keys: [KeyId; 2],
    /// This write's closed packs. Other writes may use them only once it has succeeded.
    pub closed: Dedup,
    /// This write's pages in the open pack.
    open: HashMap<PageHash, Entry>,
    /// The packs that pages were found in.
    pub borrowed: HashMap<PackId, PackInfo>,
}

impl<'a> PageWriter<'a> {
    /// `keys` are the writer's and the shared one.
    pub fn new(store: &'a Store, base: TreeReader<'a>, keys: [KeyId; 2]) -> Self {
        Self {
            store,
            base,
            keys,
            closed: Dedup::default(),
            open: HashMap::new(),
            borrowed: HashMap::new(),
        }
    }

    /// Stores what is new in `pages`, and returns the entry of each.
    pub fn place(
        &mut self,
        packer: &mut Packer<'_>,
        pages: &[Incoming<'_>],
    ) -> Result<Vec<Option<Entry>>, StoreError> {
        let mut forms = self.deduplicate(pages);
        let mut work: Vec<_> = pages.iter().zip(&mut forms).collect();
        let base = self.base;
        parallel::map(&mut work, GRAIN, |(page, form)| refine(base, page, form));
        let entries = store(packer, pages, &forms)?;

        for ((page, form), entry) in pages.iter().zip(&forms).zip(&entries) {
            if let (Form::Plain | Form::Patch(..), Some(hash), Some(entry)) =
                (form, page.hash, entry)
            {
                self.open.insert(hash, *entry);
            }
        }
        self.index_closed(packer);
        Ok(entries)
    }

    /// Moves the packs that `packer` has closed into the bounded index.
    pub fn index_closed(&mut self, packer: &mut Packer<'_>) {
        for pack in packer.take_closed() {
            self.closed.insert(pack);
            let open = packer.open_pack();
            self.open.retain(|_, entry| entry.at.frame.pack == open);
        }
    }

    fn deduplicate(&mut self, pages: &[Incoming<'_>]) -> Vec<Form> {
        let mut firsts = HashMap::with_capacity(pages.len());
        let form = |(position, page): (usize, &Incoming<'_>)| {
            let Some(hash) = page.hash else {
                return Form::Settled(None);
            };
            match self.find(&hash) {
                Some(entry) => Form::Settled(Some(entry)),
                None => first_or_repeat(&mut firsts, hash, position),
            }
        };
        pages.iter().enumerate().map(form).collect()
    }

    fn find(&mut self, hash: &PageHash) -> Option<Entry> {
        let [own, shared] = self.keys;
        let dedup = &self.store.dedup;
        if let Some((pack, at)) = dedup.find(shared, hash).or_else(|| dedup.find(own, hash)) {
            self.borrowed.insert(pack.id(), pack);
            return Some(Entry::plain(at));
        }
        let closed = || self.closed.find(own, hash).map(|(_, at)| Entry::plain(at));
        self.open.get(hash).copied().or_else(closed)
    }
}

/// Stores `pages` side by side and plain, wherever else they may be, and returns their entries.
pub fn copy(
    packer: &mut Packer<'_>,
    pages: &[Incoming<'_>],
) -> Result<Vec<Option<Entry>>, StoreError> {
    let mut firsts = HashMap::with_capacity(pages.len());
    let form = |(position, page): (usize, &Incoming<'_>)| match page.hash {
        None => Form::Settled(None),
        Some(hash) => first_or_repeat(&mut firsts, hash, position),
    };
    let forms: Vec<_> = pages.iter().enumerate().map(form).collect();
    store(packer, pages, &forms)
}

fn first_or_repeat(firsts: &mut HashMap<PageHash, usize>, hash: PageHash, position: usize) -> Form {
    match *firsts.entry(hash).or_insert(position) {
        first if first == position => Form::Plain,
        first => Form::Repeat(first),
    }
}

/// Improves `form` by looking at the page's earlier version.
fn refine(reader: TreeReader<'_>, page: &Incoming<'_>, form: &mut Form) {
    let Some(old) = page.old.filter(|_| page.hash.is_some()) else {
        return;
    };
    if matches!(form, Form::Settled(found) if *found == page.old) {
        return;
    }
    let (base, earlier) = (old.plain_page(), at_hand(reader, old));
    // Pointing at another copy would rewrite the leaf, and could lead out of the hot run.
    if earlier.as_ref() == Some(page.bytes) {
        *form = Form::Settled(Some(old));
    } else if matches!(form, Form::Plain) {
        let patch = match (old.base, &earlier) {
            (None, Some(plain)) => small_patch(plain, page.bytes),
            (None, None) => None,
            (Some(_), _) => worthwhile_patch(reader, base, page.bytes),
        };
        match patch {
            Some(patch) if patch.is_empty() => *form = Form::Settled(Some(Entry::plain(base))),
            Some(patch) => *form = Form::Patch(base, patch),
            None => {}
        }
    }
}

pub fn worthwhile_patch(reader: TreeReader<'_>, base: Location, page: &Page) -> Option<Vec<u8>> {
    let earlier = at_hand(reader, Entry::plain(base)).filter(|_| *page != ZERO)?;
    small_patch(&earlier, page)
}

/// `None` for a page that has drifted far: that is stored plain, and becomes the base of its next
/// versions. A patch is paid for again with each of them, though its frame's compression about halves it.
fn small_patch(earlier: &Page, page: &Page) -> Option<Vec<u8>> {
    patch::make(earlier, page).filter(|patch| {
        patch.len() <= TINY_PATCH || patch.len() < compress(page, Effort::Quick).len() * 3 / 4
    })
}

/// Fetching a frame to save part of a page would lose. A page that cannot be read is simply not used.
fn at_hand(reader: TreeReader<'_>, entry: Entry) -> Option<Page> {
    let mut page = [0; PAGE_SIZE];
    (reader.is_local(entry) && reader.page(entry, &mut page).is_ok()).then_some(page)
}

fn store(
    packer: &mut Packer<'_>,
    pages: &[Incoming<'_>],
    forms: &[Form],
) -> Result<Vec<Option<Entry>>, StoreError> {
    let (mut plain, mut hashes, mut patches) = (Vec::new(), Vec::new(), Vec::new());
    for (page, form) in pages.iter().zip(forms) {
        match form {
            Form::Plain => {
                plain.push(page.bytes.as_slice());
                hashes.extend(page.hash);
            }
            Form::Patch(_, patch) => patches.push(patch.as_slice()),
            Form::Settled(_) | Form::Repeat(_) => {}
        }
    }
    let mut plain = packer.add(FrameKind::Pages, &plain, &hashes)?.into_iter();
    let mut patches = packer.add(FrameKind::Patches, &patches, &[])?.into_iter();
    let mut entries = Vec::with_capacity(forms.len());
    for form in forms {
        entries.push(match *form {
            Form::Settled(entry) => entry,
            Form::Repeat(first) => entries[first],
            Form::Patch(base, _) => patches.next().map(|at| Entry::patched(at, base)),
            Form::Plain => plain.next().map(Entry::plain),
        });
    }
    Ok(entries)
}
