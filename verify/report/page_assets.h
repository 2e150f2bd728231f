// The style sheet and the script that every page embeds.
#pragma once

#include <string_view>

namespace fla_verify {

// The map's levels run from pale to strong blue up to the limit, and from amber to red past it, so that the
// limit stands out to readers who cannot tell red from green.
inline constexpr std::string_view kPageStyle = R"css(
:root {
  color-scheme: light dark;
  --page: #f6f7f9; --card: #fff; --ink: #1b2028; --faint: #59626f; --rule: #dde1e7; --code: #eef0f4;
  --pass: #14733b; --fail: #c0222c; --inconclusive: #8a5a00;
  --level0: #e6edf5; --level1: #bcd2ea; --level2: #6f9fd3; --level3: #f5b745; --level4: #e8662a;
  --level5: #b3162a; --level6: #5b1a8c;
  --line0: #1f5fa8; --line1: #d9641e; --line2: #1b8a6b; --line3: #a03fb0;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #101318; --card: #191d24; --ink: #e4e8ee; --faint: #9aa4b2; --rule: #2f3641; --code: #232933;
    --pass: #5fd38a; --fail: #ff7d82; --inconclusive: #f0bc52;
    --level0: #222c39; --level1: #2c4869; --level2: #4179b8; --level3: #e6b455; --level4: #f07f3c;
    --level5: #f0364c; --level6: #d9a6ff;
    --line0: #7db5f5; --line1: #f5a061; --line2: #55cfae; --line3: #d791e3;
  }
}
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1040px; margin: 0 auto; padding: 24px 16px 48px; }
header, section { background: var(--card); border: 1px solid var(--rule); border-radius: 8px;
  padding: 16px 22px; margin-bottom: 16px; }
header { border-left: 8px solid currentColor; }
header p { margin: 2px 0 0; color: var(--faint); }
h1 { margin: 0; font-size: 26px; line-height: 1.3; }
h1 span { color: var(--ink); font-size: 20px; font-weight: 500; margin-left: 10px; }
h2 { margin: 0 0 10px; font-size: 17px; }
h2 span { font-weight: 400; }
h1, h2, p, dd, summary, figcaption { overflow-wrap: anywhere; }
.pass { color: var(--pass); }
.fail, .crash, .timeout { color: var(--fail); }
.inconclusive, .known { color: var(--inconclusive); }
.skipped, .caption, .legend, dt, th { color: var(--faint); }
.caption, .legend { font-size: 13px; margin: 6px 0 0; }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: 4px 18px; margin: 0 0 8px; }
dd { margin: 0; white-space: pre-wrap; }
dd.command { display: flex; gap: 8px; align-items: flex-start; }
code { font: 13px/1.7 ui-monospace, monospace; }
.command code { flex: 1; min-width: 0; background: var(--code); border-radius: 5px; padding: 3px 9px;
  user-select: all; }
button { font: inherit; font-size: 13px; padding: 3px 12px; color: inherit; background: var(--code);
  border: 1px solid var(--rule); border-radius: 5px; cursor: pointer; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums; }
th { font-weight: 500; white-space: nowrap; }
th, td { text-align: left; vertical-align: top; padding: 4px 16px 4px 0; border-bottom: 1px solid var(--rule); }
summary { cursor: pointer; margin-top: 8px; color: var(--faint); }
figure { margin: 14px 0 0; min-width: 0; }
figcaption { font-size: 14px; font-weight: 600; margin-bottom: 4px; }
figcaption span { font-weight: 400; color: var(--faint); }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 0 24px; }
svg { display: block; width: 100%; height: auto; overflow: visible; }
.scroll svg { min-width: 720px; }
svg text { fill: var(--faint); font-size: 12px; }
.line, .grid, .tick, .limit, .mark, .chunk-edge, .sequence-edge { fill: none; }
.line { stroke: currentColor; stroke-width: 1.3; }
.grid { stroke: var(--rule); }
.tick { stroke: var(--faint); }
.limit { stroke: var(--fail); stroke-dasharray: 6 4; }
.mark { stroke: var(--ink); stroke-dasharray: 2 3; }
.chunk-edge { stroke: var(--ink); stroke-dasharray: 1 3; opacity: .6; }
.sequence-edge { stroke: var(--ink); stroke-width: 1.5; }
path[class^=level] { fill: currentColor; shape-rendering: crispEdges; }
.legend span { white-space: nowrap; margin-left: 10px; }
.legend i { display: inline-block; width: 12px; height: 12px; margin-right: 5px; vertical-align: -1px;
  border-radius: 2px; background: currentColor; }
.level0 { color: var(--level0); } .level1 { color: var(--level1); } .level2 { color: var(--level2); }
.level3 { color: var(--level3); } .level4 { color: var(--level4); } .level5 { color: var(--level5); }
.level6 { color: var(--level6); }
.line0 { color: var(--line0); } .line1 { color: var(--line1); } .line2 { color: var(--line2); }
.line3 { color: var(--line3); }
.features { margin: 8px 0 0; }
.features dd { white-space: normal; }
.features span { display: inline-block; margin: 0 4px 4px 0; padding: 0 8px; font-size: 13px;
  background: var(--code); border-radius: 10px; }
.features .unseen { background: none; outline: 1px dashed var(--faint); outline-offset: -1px; color: var(--faint); }
.features b { font-weight: 400; color: var(--faint); }
)css";

// Where the clipboard is closed to a page, the command is at least selected.
inline constexpr std::string_view kPageScript = R"js(
for (const button of document.querySelectorAll('.command button')) {
  button.onclick = async () => {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command);
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = 'Copied';
    } catch {
      button.textContent = 'Selected';
    }
  };
}
)js";

}  // namespace fla_verify
