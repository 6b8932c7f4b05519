// The SQL editor.

import { language } from "./language.js";
import {
  Compartment,
  Decoration,
  EditorView,
  HighlightStyle,
  StateField,
  acceptCompletion,
  autocompletion,
  bracketMatching,
  closeBrackets,
  closeBracketsKeymap,
  defaultKeymap,
  history,
  historyKeymap,
  keymap,
  lineNumbers,
  placeholder,
  syntaxHighlighting,
  tags,
} from "./libraries.js";
import { split, statementAt } from "./statements.js";

/** Finding the statement at the cursor reads the whole script, at each key. */
const MARKED_SCRIPT_CHARS_MAX = 100_000;

const colours = HighlightStyle.define([
  { tag: [tags.keyword, tags.null, tags.bool], color: "var(--keyword)" },
  { tag: [tags.typeName, tags.number], color: "var(--literal)" },
  { tag: tags.string, color: "var(--string)" },
  { tag: tags.special(tags.string), color: "inherit" },
  { tag: tags.comment, color: "var(--muted)", fontStyle: "italic" },
]);

/** Marks the lines of the statement that Run would run. */
const currentStatement = StateField.define({
  create: markStatement,
  update: (marks, { docChanged, selection, state }) =>
    docChanged || selection ? markStatement(state) : marks,
  provide: (field) => EditorView.decorations.from(field),
});

function markStatement({ doc, selection: { main } }) {
  const isMarked = main.empty && doc.length <= MARKED_SCRIPT_CHARS_MAX;
  const statement = isMarked && statementAt(doc.toString(), main.head);
  if (!statement) return Decoration.none;
  const marks = [];
  for (let at = statement.from; at <= statement.to; at = doc.lineAt(at).to + 1) {
    marks.push(Decoration.line({ class: "current" }).range(doc.lineAt(at).from));
  }
  return Decoration.set(marks);
}

export function createEditor(parent, { script, onChange, onRun, onEscape }) {
  const names = new Compartment();
  const bind = (key, action) => ({ key, run: () => (action(), true) });
  const view = new EditorView({
    parent,
    doc: script,
    extensions: [
      // Tab is not taken for indenting, so that it always leads out of the editor.
      keymap.of([
        bind("Mod-Enter", onRun),
        bind("Escape", onEscape),
        { key: "Tab", run: acceptCompletion },
        ...closeBracketsKeymap,
        ...defaultKeymap,
        ...historyKeymap,
      ]),
      names.of(language([])),
      autocompletion({ icons: false }),
      bracketMatching(),
      closeBrackets(),
      currentStatement,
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

    /** The statements of the selection, or else the one at the cursor. */
    chosen() {
      const { from, to, empty } = view.state.selection.main;
      if (!empty) return split(view.state.sliceDoc(from, to)).map(({ sql }) => sql);
      const statement = statementAt(view.state.doc.toString(), from);
      return statement ? [statement.sql] : [];
    },

    /** Puts the cursor in a statement, which is added above the script unless it is there already. */
    offer(text) {
      const sql = text.trim().replace(/;$/, "");
      const script = view.state.doc.toString();
      const found = split(script).find((statement) => statement.sql === sql);
      const added = view.state.toText(script.trim() ? `${sql};\n\n` : `${sql};`);
      view.dispatch({
        changes: found ? [] : { from: 0, insert: added },
        selection: { anchor: found?.to ?? view.state.toText(sql).length },
        scrollIntoView: true,
      });
      view.focus();
    },
  };
}
