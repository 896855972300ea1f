// What report/web sends, and what the two sources make of it. Times are in nanoseconds.

type Fields = Record<string, any>;
type Child = Node | string | null | undefined | false;
/** `count` is how many there are, of which `rows` may be only the first. */
type List = { rows: Fields[]; count: number };

interface About {
  title: string;
  version: string;
  /** Empty for all of a job's pages. */
  pages: string[];
  first_page?: string;
  /** Only a report has one. */
  budget_bytes?: number;
}

interface Source {
  about(): Promise<About>;
  section(name: string): Promise<Fields>;
  timeline(choice: { rank?: string; group?: string; follow?: string }): Promise<TimelineSource>;
}

interface Column {
  key: string;
  title: string;
  hint?: string;
  /** Without it the column is text. */
  format?: (value: number) => string;
  cell?: (row: Fields) => Child;
  hasBar?: boolean;
  /** The key of the value that would fill the bar. Otherwise the column's largest does. */
  whole?: string;
  /** Takes the spare width, as the first text otherwise does. */
  isWide?: boolean;
}

// On the timeline, times count from the start of the trace.

type Stretch = [from: number, to: number];

interface Track {
  number: number;
  process: number;
  title: string;
  first_row: number;
  rows: number;
  is_sampled: boolean;
}

interface Counter {
  process: number;
  title: string;
  low: number;
  high: number;
  is_bytes: boolean;
}

interface Layout {
  /** `origin` is the timeline's 0 on that process's own clock, which is too large for a number. */
  processes: { title: string; rank: number | null; pid: number; host: string; origin: string }[];
  tracks: Track[];
  counters: Counter[];
  extent: Stretch;
  /** A short stretch with nearly all events, which shows at first. */
  crowded: Stretch | null;
  events: number;
  notes: string[];
  health: string[];
  // From a report:
  left_out?: string[];
  exact?: Stretch | null;
  // From the server:
  version?: number;
  is_live?: boolean;
  group?: number;
  groups?: string[];
}

interface PackedSlices {
  rows: [firstIndex: number, base64: string][];
  labels: [name: string, category: string, kind: string][];
}

interface Label {
  name: string;
  category: string;
  kind: string;
}

/** One event, or `count` merged neighbours under the label of a typical one. */
interface Slice {
  index: number;
  start: number;
  end: number;
  label: Label;
  count: number;
  idle: number;
  isUnfinished: boolean;
}

type Points = Record<"time" | "low" | "high" | "last", number[]>;

interface Picture {
  rows: Map<number, Slice[]>;
  points: Map<number, Points>;
}

interface Wish {
  rows: number[];
  counters: number[];
  from: number;
  to: number;
  grain: number;
}

type Role = "parent" | "operator" | "launch" | "launched" | "origin" | "continuation";

interface TraceEvent {
  index: number;
  row: number;
  name: string;
  category: string;
  start: number;
  duration_ns: number | null;
  self_ns: number | null;
  step: number | null;
  finished: boolean | null;
  end_tid: number | null;
  args: string | null;
  roles?: Role[] | null;
  targets?: number[] | null;
}

interface Chosen {
  event: TraceEvent;
  links: { role: Role; event: TraceEvent }[];
}

/** `first` and `last` are the numbers of the tracks at its top and bottom. */
type Region = { from: number; to: number; first: number; last: number };

interface CriticalPaths {
  paths: {
    process: number;
    step: number | null;
    runs: [track: number, start: number, end: number][];
    kinds: Fields[];
  }[];
  lack?: string;
}

type Match = { matches: number; before: number; event: number };

interface TimelineSource {
  layout: Layout;
  picture(wish: Wish): Promise<Picture>;
  events(indexes: number[], withLinks: boolean): Promise<TraceEvent[]>;
  find(text: string, start: number, index: number, isBack: boolean): Promise<Match>;
  totals(tracks: Track[], from: number, to: number): Promise<List>;
  criticalPaths(step: string): Promise<CriticalPaths>;
  forPerfetto?(from: number, to: number): Promise<ArrayBuffer>;
}

/** A band of the timeline: a process's heading, a track or a counter. */
interface Band {
  key: string;
  title: string;
  process: number;
  top: number;
  height: number;
  track?: Track;
  shownRows?: number;
  counter?: number;
  /** Undefined if it cannot be folded. */
  isFolded?: boolean;
}

/** What the reader has picked out. */
interface Marks {
  search: string;
  chosen?: Chosen;
  region?: Region;
  critical?: CriticalPaths;
  /** Where a link from another page points. */
  place?: { time: number; process: number };
}
