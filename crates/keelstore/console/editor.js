// The SQL editor.

import { language } from "./language.js";
import {
  Compartment,
  Decoration,
  EditorView,
  HighlightStyle,
  StateEffect,
  StateField,
  acceptCompletion,
  autocompletion,
  bracketMatching,
  closeBrackets,
  closeBracketsKeymap,
  completionKeymap,
  defaultKeymap,
  history,
  historyKeymap,
  keymap,
  lineNumbers,
  placeholder,
  selectedCompletionIndex,
  syntaxHighlighting,
  tags,
} from "./libraries.js";
import { split, statementsAt } from "./statements.js";

/** Finding the statement at the cursor reads the whole script, at each key. */
const MARKED_SCRIPT_CHARS_MAX = 100_000;

const colours = HighlightStyle.define([
  { tag: [tags.keyword, tags.null, tags.bool], color: "var(--keyword)" },
  { tag: [tags.typeName, tags.number], color: "var(--literal)" },
  { tag: tags.string, color: "var(--string)" },
  { tag: tags.special(tags.string), color: "inherit" },
  { tag: tags.comment, color: "var(--muted)", fontStyle: "italic" },
]);

/** Marks the lines of the statements that Run would run. */
const currentStatement = StateField.define({
  create: markStatement,
  update: (marks, { docChanged, selection, state }) =>
    docChanged || selection ? markStatement(state) : marks,
  provide: (field) => EditorView.decorations.from(field),
});

function markStatement({ doc, selection: { main } }) {
  const isMarked = main.empty && doc.length <= MARKED_SCRIPT_CHARS_MAX;
  const statements = isMarked ? statementsAt(doc.toString(), main.head) : [];
  if (statements.length === 0) return Decoration.none;
  const marks = [];
  for (let at = statements[0].from; at <= statements.at(-1).to; at = doc.lineAt(at).to + 1) {
    marks.push(Decoration.line({ class: "current" }).range(doc.lineAt(at).from));
  }
  return Decoration.set(marks);
}

const setErrorMarks = StateEffect.define();

/** Marks the place of an error, until the script changes. */
const errorMarks = StateField.define({
  create: () => Decoration.none,
  update: (marks, { docChanged, effects }) =>
    effects.find((effect) => effect.is(setErrorMarks))?.value ??
    (docChanged ? Decoration.none : marks),
  provide: (field) => EditorView.decorations.from(field),
});

/** The list opens unasked, so Enter takes only a completion that the user has moved to. */
const completionKeys = [
  ...completionKeymap.filter(({ key }) => key !== "Enter"),
  {
    key: "Enter",
    run: (view) => selectedCompletionIndex(view.state) > 0 && acceptCompletion(view),
  },
  { key: "Tab", run: acceptCompletion },
];

export function createEditor(parent, { script, onChange, onEscape }) {
  const names = new Compartment();
  const view = new EditorView({
    parent,
    doc: script,
    extensions: [
      // Tab is not taken for indenting, so that it always leads out of the editor.
      keymap.of([
        ...completionKeys,
        // The page runs the statements. Here the key must only not add a line.
        { key: "Mod-Enter", run: () => true, shift: () => true },
        { key: "Escape", run: () => (onEscape(), true) },
        ...closeBracketsKeymap,
        ...defaultKeymap,
        ...historyKeymap,
      ]),
      names.of(language([])),
      autocompletion({ icons: false, defaultKeymap: false }),
      bracketMatching(),
      closeBrackets(),
      currentStatement,
      errorMarks,
      history(),
      lineNumbers(),
      placeholder("SELECT * FROM system.tables"),
      syntaxHighlighting(colours),
      EditorView.contentAttributes.of({ "aria-label": "SQL" }),
      EditorView.updateListener.of(({ docChanged, state }) => {
        if (docChanged) onChange(state.doc.toString());
      }),
    ],
  });

  return {
    focus: () => view.focus(),

    setColumns: (columns) => view.dispatch({ effects: names.reconfigure(language(columns)) }),

    /** Every statement, as `{from, to, sql}`. */
    all: () => split(view.state.doc.toString()),

    /** The statements of the selection, or else those at the cursor. */
    chosen() {
      const { from, to, empty } = view.state.selection.main;
      if (empty) return statementsAt(view.state.doc.toString(), from);
      const selected = split(view.state.sliceDoc(from, to));
      return selected.map((it) => ({ ...it, from: from + it.from, to: from + it.to }));
    },

    lineAt: (at) => view.state.doc.lineAt(at).number,

    /**
     * Marks `position`, which counts from the start of `statement`, and gives its `{line, column}`
     * in the script. Gives null if the script no longer has the statement.
     */
    markError({ from, sql }, position = { line: 1, column: 1 }) {
      const { doc } = view.state;
      const script = doc.toString();
      const start = script.startsWith(sql, from)
        ? from
        : split(script).find((statement) => statement.sql === sql)?.from;
      if (start === undefined) return null;
      const at = start + offsetOf(sql, position);
      const line = doc.lineAt(at);
      const marks = [Decoration.line({ class: "failed" }).range(line.from)];
      const [word] = script.slice(at, line.to).match(/^([\p{L}\d_]+|\S)/u) ?? [];
      if (word) marks.push(Decoration.mark({ class: "fault" }).range(at, at + word.length));
      view.dispatch({
        effects: [setErrorMarks.of(Decoration.set(marks, true)), EditorView.scrollIntoView(at)],
      });
      return { line: line.number, column: [...script.slice(line.from, at)].length + 1 };
    },

    clearError: () => view.dispatch({ effects: setErrorMarks.of(Decoration.none) }),

    /** Chooses the statements of `text`, which is added above the script unless it is there. */
    offer(text) {
      const offered = view.state.toText(text.trim()).toString();
      const statements = split(offered);
      if (statements.length === 0) return;
      const script = view.state.doc.toString();
      const present = split(script);
      const index = present.findIndex((_, start) =>
        statements.every(({ sql }, at) => present[start + at]?.sql === sql),
      );
      const chosen = index < 0 ? statements : present.slice(index, index + statements.length);
      const [{ from }, { to }] = [chosen[0], chosen.at(-1)];
      const insert = terminated(offered) + (script.trim() ? "\n\n" : "");
      view.dispatch({
        changes: index < 0 ? { from: 0, insert } : [],
        selection: { anchor: chosen.length > 1 ? from : to, head: to },
        scrollIntoView: true,
      });
      view.focus();
    },
  };
}

/** Ends the last statement with a semicolon. It goes before a comment, which would swallow it. */
function terminated(text) {
  const { to } = split(text).at(-1);
  const isEnded = split(`${text}\nnext`).at(-1).sql === "next";
  return isEnded ? text : `${text.slice(0, to)};${text.slice(to)}`;
}

/** The server counts columns in code points, and JavaScript in UTF-16 units. */
function offsetOf(sql, { line, column }) {
  const lines = sql.split("\n").slice(0, line);
  const start = [...lines.pop()].slice(0, column - 1).join("");
  return [...lines, start].join("\n").length;
}
