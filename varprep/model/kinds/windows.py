"""`--overflow window`: a long chat becomes several shorter ones, which are cut only between turns.

    chat        system user1 | answer1 result1 | answer2 result2 | answer3 user2 | answer4
    window 1    system user1 | ANSWER1 result1 | ANSWER2
    window 2    system user1 |                 | answer2 result2 | ANSWER3 user2 | ANSWER4

Capitals are trained. A turn is an answer and the messages that follow it, so a call stays with its result. What is
left when turns are taken out is the template's own rendering of the shorter chat. An answer is trained only after the
whole turn before it, and after the turn that has the user's latest request.
"""

import itertools
from functools import cached_property
from typing import NamedTuple

import numpy as np

from varprep.base.arrays import Bools, Ints, ends_of, run_sums, starts_of
from varprep.base.frozen import frozen
from varprep.model.kinds.example_kind import Cut, Divided, ExampleKind, gather_batches
from varprep.model.ledger import NO_WHOLE_TURN, Count, Ledger, ledger_of_dropped
from varprep.model.pieces import Pieces
from varprep.model.segments import Role, Trait, has_trait
from varprep.model.tokens import Tokens

_LONGEST_OPENING, _SHORTEST_MESSAGE = 32, 32  # tokens
_MOST_MESSAGES = 8  # that one prompt has shortened

Gaps = list[tuple[Ints, Ints]]
"""Spans to take out of each of some pieces, in rising order."""


def has_roles(pieces: Pieces) -> Bools:
    """Whether each piece's messages are known. Those of tokenized records, and of formats 1 and 2, are not."""
    segments = pieces.segments
    return run_sums(has_trait(segments.role, Trait.SHOWS_TURNS), segments.counts) > 0


def is_chat(pieces: Pieces) -> Bools:
    """Whether a template wrote each piece's prompt. A plain prompt has no markup but a BOS."""
    segments = pieces.segments
    is_markup = has_trait(segments.role, Trait.MARKUP) & ~segments.is_first
    return run_sums(is_markup & (segments.starts < segments.repeated(pieces.prompt)), segments.counts) > 0


@frozen
class Turns:
    """The answers of some chats, and the turns that they begin. Places count the tokens of all chats, end to end."""

    chat_starts: Ints
    answer_chats: Ints
    answer_starts: Ints
    answer_ends: Ints
    """For each answer, its chat and its place."""
    answers: Ints
    """For each turn, the answer that begins it. A chat's first turn is that after its first user message."""
    headers: Ints
    """For each turn, where the header of that answer starts. Where the template writes none, -1."""
    bodies: Ints
    """For each turn, where to cut if the template writes no header: at or near the start of its answer."""
    has_system: Bools
    """For each turn, whether it holds a system prompt. Mistral's templates put that and the tools in a late turn."""
    has_request: Bools
    """For each turn, whether the user says anything in it."""

    @classmethod
    def of(cls, pieces: Pieces, tokens: Tokens | None) -> "Turns":
        """Without `tokens`, `bodies` may be a few tokens off."""
        segments = pieces.segments
        role, chat = segments.role, segments.repeated(np.arange(len(segments.counts)))
        starts = starts_of(segments.length)
        is_answer, is_users = has_trait(role, Trait.OUTPUT), has_trait(role, Trait.FROM_USER)
        goes_on = is_answer & (np.roll(role, 1) == Role.ANSWER) & ~segments.is_first & (segments.parent == 1)
        firsts, lasts = np.flatnonzero(is_answer & ~goes_on), np.flatnonzero(is_answer & ~np.roll(goes_on, -1))
        said, users, systems = map(np.cumsum, (has_trait(role, Trait.INPUT), is_users, role == Role.SYSTEM))
        # Two answers in a row are one turn, since the results of the first may come after the second.
        follows_message = np.diff(said[firsts], prepend=0) > 0
        users_before: Ints = users - segments.repeated((users - is_users)[segments.firsts])
        has_user = run_sums(is_users, segments.counts) > 0
        answers = np.flatnonzero(follows_message & ((users_before[firsts] > 0) | ~has_user[chat[firsts]]))
        begins = firsts[answers]
        has_header = (role[begins - 1] == Role.HEADER) & ~segments.is_first[begins]
        shifts = 0 if tokens is None else _opening_shifts(pieces, tokens, begins, has_header)
        return cls(
            starts[segments.firsts],
            chat[firsts],
            starts[firsts],
            starts[lasts] + segments.length[lasts],
            answers,
            np.where(has_header, starts[begins - 1], -1),
            starts[begins] + shifts,
            np.diff(systems[begins], append=systems[-1]) > 0,
            np.diff(users[begins], append=users[-1]) > 0,
        )

    @cached_property
    def chats(self) -> Ints:
        """The chat of each turn."""
        return np.asarray(self.answer_chats[self.answers])

    @cached_property
    def first_turns(self) -> Ints:
        """For each turn, the first one of its chat."""
        return np.searchsorted(self.chats, self.chats)

    @cached_property
    def _system_turns(self) -> Ints:
        """For each turn, the first one of its chat or a later chat that has a system prompt."""
        with_system = np.append(np.flatnonzero(self.has_system), len(self.answers))
        return np.asarray(with_system[np.searchsorted(with_system, self.first_turns)])

    @cached_property
    def _request_turns(self) -> Ints:
        """For each turn, the latest one up to it in which the user speaks, or -1."""
        return np.maximum.accumulate(np.where(self.has_request, np.arange(len(self.answers)), -1))

    def left_out(self, resumes: Ints, needed: Ints) -> Gaps:
        """The three spans that a window lacks if it resumes at a turn, and trains what follows the turn `needed`.

        Between them lie the turns that it keeps all the same: those of the system prompt and of the latest request.
        """
        first, request = self.first_turns[resumes], self._request_turns[needed]
        kept = self._system_turns[resumes], np.where(request < first, resumes, request)
        earlier, later = np.sort(np.minimum(kept, resumes), axis=0)
        turns = (first, earlier), (np.minimum(earlier + 1, later), later), (np.minimum(later + 1, resumes), resumes)
        edges = np.maximum.accumulate([edge for pair in turns for edge in self._between(*pair)], axis=0)
        edges -= self.chat_starts[self.chats[resumes]]
        return list(zip(edges[0::2], edges[1::2], strict=True))

    def _between(self, first: Ints, last: Ints) -> tuple[Ints, Ints]:
        """From header to header, or if either turn has none, from answer to answer."""
        both = (self.headers[first] >= 0) & (self.headers[last] >= 0)
        start, stop = (np.where(both, self.headers[turn], self.bodies[turn]) for turn in (first, last))
        return start, stop

    def saved(self, resumes: Ints, needed: Ints) -> Ints:
        """The tokens of `left_out`."""
        return np.asarray(sum(stop - start for start, stop in self.left_out(resumes, needed)))


def _opening_shifts(pieces: Pieces, tokens: Tokens, answers: Ints, has_header: Bools) -> Ints:
    """How far each turn's body lies from the start of its answer, which is the segment `answers`.

    Gemma 4's templates give the first answer a header, and none to those after a tool's result. The prompt of such an
    answer may end with what the first answer itself began with, or the answer may begin with the first one's header.
    """
    segments, shifts = pieces.segments, np.zeros(len(answers), np.int64)
    chats = segments.repeated(np.arange(len(pieces)))[answers]
    first_turns = np.searchsorted(chats, chats)
    if not len(odd := np.flatnonzero(~has_header & has_header[first_turns])):
        return shifts
    own, first, addresses = (
        answers[odd],
        answers[first_turns[odd]],
        segments.repeated(pieces.start) + segments.addresses,
    )

    def ids(chosen: Ints, places: Ints) -> Ints:
        """A row for each segment, with -1 for a place outside it."""
        lengths = segments.length[chosen, None]
        wanted = (addresses[chosen, None] + np.clip(places, 0, lengths - 1)).ravel()
        found = tokens.gather(wanted, np.ones(len(wanted), np.int64)).ids.astype(np.int64).reshape(len(chosen), -1)
        return np.where((places >= 0) & (places < lengths), found, -1)

    places = np.arange(_LONGEST_OPENING)
    header, first_start, own_start = (ids(chosen, places) for chosen in (first - 1, first, own))
    before = ids(own - 1, segments.length[own - 1, None] - _LONGEST_OPENING + places)
    for size in places[1:].tolist():
        is_prompted = ((before[:, -size:] == first_start[:, :size]) & (first_start[:, :size] >= 0)).all(axis=1)
        shifts[odd[is_prompted & (segments.role[own - 1] == Role.TEMPLATE)]] = -size
    writes_header = ((own_start == header) | (header < 0)).all(axis=1) & (header[:, -1] < 0)
    shifts[odd[writes_header]] = segments.length[first - 1][writes_header]
    return shifts


def in_windows(pieces: Pieces, is_long: Bools, cut: Cut, kind: ExampleKind) -> Divided:
    """Puts windows in the place of the long chats, and accounts for what they repeat and what they lose."""
    origins, tables = [np.flatnonzero(~is_long)], [pieces.filter(~is_long)]
    count, held, distinct, trained, lost_answers = np.zeros((5, len(pieces)), np.int64)
    for chosen, chats, arrays in gather_batches(pieces, is_long, cut.tokens):
        windows = _windows_of(chats, cut.tokens, kind.trained_tokens(chats, arrays.mask), cut.width)
        lost_answers[chosen] = windows.lost_answers
        if len(windows.pieces):
            made, owners = kind.recount(windows.pieces, cut.tokens), chosen[windows.chats]
            origins.append(owners)
            tables.append(made)
            np.add.at(count, owners, 1)
            np.add.at(held, owners, made.length)
            np.add.at(distinct, owners, windows.new_tokens)
            np.add.at(trained, owners, made.trained)

    lost = pieces.replace(length=pieces.length - distinct, trained=pieces.trained - trained)
    is_cut = (count > 0) & (lost.length > 0)
    change = ledger_of_dropped(NO_WHOLE_TURN, pieces.counts(is_long & (count == 0)))
    change += Ledger.of_counts(lost.counts(is_cut), lambda some: Ledger(cut=some))
    change += Ledger.of_counts(pieces.counts(count > 1), lambda some: Ledger(split=some))
    figures = np.maximum(count - 1, 0), held - distinct, lost_answers
    by_source = zip(*(np.bincount(pieces.source, values).astype(int).tolist() for values in figures), strict=True)
    change += Ledger.of_sources(
        {
            source: Ledger(extra_pieces=extra, context=Count(extra, repeated), lost_answers=answers)
            for source, (extra, repeated, answers) in enumerate(by_source)
            if extra or answers
        }
    )
    order = np.argsort(np.concatenate(origins), kind="stable")
    return Divided(Pieces.join(tables).take(order), change, np.flatnonzero(is_cut))


class _Windows(NamedTuple):
    pieces: Pieces
    """In the order of their chats. Their trained tokens have yet to be counted."""
    chats: Ints
    """The chat of each."""
    new_tokens: Ints
    """How many of its tokens no earlier window has."""
    lost_answers: Ints
    """For each chat, how many of the answers to train fit in no window."""


def _windows_of(chats: Pieces, tokens: Tokens, is_trained: Bools, width: int) -> _Windows:
    """The fewest windows that train each answer that can fit. `is_trained` has an entry for each token."""
    turns = Turns.of(chats, tokens)
    edges = np.stack([turns.answer_starts, turns.answer_ends], axis=1).ravel()
    to_train = np.flatnonzero(np.logical_or.reduceat(np.append(is_trained, False), edges)[0::2])
    chat, ends = turns.answer_chats[to_train], turns.answer_ends[to_train]

    # An answer's window resumes no later than the turn before its own. So it ends no later than `limits`.
    before = np.searchsorted(turns.answers, to_train, side="right") - 2
    resumes = np.flatnonzero((before >= 0) & (np.append(turns.chats, -1)[np.maximum(before, -1)] == chat))
    limits = turns.chat_starts[chat] + width
    limits[resumes] += turns.saved(before[resumes], before[resumes])
    fits = ends <= limits
    firsts, lasts = _fewest_windows(chat[fits], ends[fits], limits[fits])
    firsts, lasts = np.flatnonzero(fits)[firsts], np.flatnonzero(fits)[lasts]

    owners, base = chat[firsts], turns.chat_starts[chat[firsts]]
    whole = chats.take(owners)
    is_last = np.diff(turns.answer_chats, append=-1)[to_train[lasts]] != 0
    stops = np.where(is_last & (base + whole.length <= limits[firsts]), whole.length, ends[lasts] - base)
    gaps = _gaps(turns, before[firsts], stops - width)
    # A window trains all that follows the answers before it. With --train-on all, that is more than answers.
    is_later = np.diff(chat, prepend=-1)[firsts] == 0
    trains_from = np.where(is_later, ends[firsts - 1] - base, 0)
    whole = whole.replace(context=np.maximum(whole.context, trains_from))
    whole = _with_window_bounds(whole, owners, np.where(is_later, _in_example(chats, base + trains_from), 0))
    kept = [base + edge for edge in (0, *itertools.chain(*gaps), stops)]
    held = list(zip(kept[0::2], kept[1::2], strict=True))
    lost_answers = np.bincount(chat[~fits], minlength=len(chats))
    return _Windows(whole.without(*gaps, (stops, whole.length)), owners, _new_tokens(held), lost_answers)


def _fewest_windows(chats: Ints, ends: Ints, limits: Ints) -> tuple[Ints, Ints]:
    """The first and the last answer of each window. Each takes all that end within the limit of its first."""
    chat_stops = np.searchsorted(chats, chats, side="right")
    stops = np.minimum(np.searchsorted(ends, limits, side="right"), chat_stops)
    is_first, beginning = np.zeros(len(chats), bool), np.flatnonzero(np.diff(chats, prepend=-1))
    while len(beginning):  # one more window of each chat
        is_first[beginning] = True
        beginning = stops[beginning][stops[beginning] < chat_stops[beginning]]
    return np.flatnonzero(is_first), stops[is_first] - 1


def _gaps(turns: Turns, needed: Ints, excess: Ints) -> Gaps:
    """The fewest turns without which each window is shorter by `excess`. It resumes at the turn `needed` or before."""
    long = np.flatnonzero(excess > 0)
    needed = needed[long]
    too_early, enough = turns.first_turns[needed], needed
    while (enough - too_early > 1).any():
        middle = (too_early + enough + 1) // 2
        is_enough = turns.saved(middle, needed) >= excess[long]
        too_early, enough = np.where(is_enough, too_early, middle), np.where(is_enough, middle, enough)
    edges = np.zeros((3, 2, len(excess)), np.int64)
    edges[:, :, long] = turns.left_out(enough, needed)
    return [(start, stop) for start, stop in edges]


def _in_example(chats: Pieces, ends: Ints) -> Ints:
    """These ends of segments, as places in their uncut examples."""
    segments = chats.segments
    places = segments.repeated(chats.offset) + segments.offsets + segments.length
    return np.asarray(places[np.searchsorted(ends_of(segments.length), ends)])


def _with_window_bounds(windows: Pieces, chats: Ints, starts: Ints) -> Pieces:
    """The windows of a chat divide what it stood for: its example, or its part of that if it was a window before."""
    starts = np.maximum(starts, windows.window_start)
    is_last = np.diff(chats, append=-1) != 0
    stops = np.where(
        is_last, np.where(windows.is_window, windows.window_stop, windows.full_length), np.roll(starts, -1)
    )
    is_whole = (starts == 0) & (stops == windows.full_length)
    return windows.replace(window_start=starts, window_stop=np.where(is_whole, 0, stops))


def _new_tokens(held: list[tuple[Ints, Ints]]) -> Ints:
    """Given the spans of each window, how many tokens each adds to their union."""
    starts, stops = (np.stack(edges, axis=1).ravel() for edges in zip(*held, strict=True))
    order, new = np.argsort(starts, kind="stable"), np.zeros(len(starts), np.int64)
    covered = np.append(0, np.maximum.accumulate(stops[order]))[:-1]
    new[order] = np.maximum(stops[order] - np.maximum(starts[order], covered), 0)
    return np.asarray(new.reshape(-1, len(held)).sum(axis=1))


def has_spare_turns(pieces: Pieces) -> bool:
    """Whether a window of any of these pieces could leave a turn out."""
    return len(pieces) > 0 and bool(has_roles(pieces)[shorter_prompts(pieces, None)[0]].any())


def shorter_prompts(pieces: Pieces, tokens: Tokens | None) -> tuple[Ints, Gaps]:
    """Each way to take turns out of a prompt: the piece, and the spans that it loses. A piece's longest comes first."""
    turns = Turns.of(pieces, tokens)
    in_prompt = np.flatnonzero(turns.answer_ends[turns.answers] <= (turns.chat_starts + pieces.prompt)[turns.chats])
    chats = turns.chats[in_prompt]
    needed = in_prompt[np.searchsorted(chats, chats, side="right") - 1]
    is_shorter = turns.saved(in_prompt, needed) > 0
    return chats[is_shorter], turns.left_out(in_prompt[is_shorter], needed[is_shorter])


def with_shorter_messages(chats: Pieces, sides: Ints) -> Pieces:
    """For prompts that have no turn to spare. Their longest messages lose their middles, so that `sides` is the length
    of a whole sequence, or else until the messages and the answers have as much room. Markup and system prompt stay."""
    segments = chats.segments
    is_said = has_trait(segments.role, Trait.SHORTENABLE)
    sizes = np.where(is_said & (segments.starts < segments.repeated(chats.prompt)), segments.length, 0)
    by_size, places = np.lexsort((-sizes, segments.repeated(np.arange(len(chats))))), np.arange(_MOST_MESSAGES)
    longest = by_size[segments.firsts[:, None] + np.minimum(places, segments.counts[:, None] - 1)]
    sizes = np.where(places < segments.counts[:, None], sizes[longest], 0)
    said = sizes.sum(axis=1)
    room = sides - (chats.prompt - said)
    excess = np.minimum(chats.longest_sequence - sides, said - room // 2)
    # The most that each may keep, if the first so many are cut to one length.
    most = ((sizes.cumsum(axis=1) - excess[:, None]) // (places + 1)).max(axis=1)
    lost = np.maximum(sizes - np.maximum(most, _SHORTEST_MESSAGE)[:, None], 0)
    starts = np.where(lost > 0, segments.starts[longest] + (sizes - lost) // 2, 0)
    order = np.argsort(starts, axis=1)
    starts, lost = (np.take_along_axis(column, order, axis=1) for column in (starts, lost))
    return chats.without(*zip(starts.T, (starts + lost).T, strict=True))
