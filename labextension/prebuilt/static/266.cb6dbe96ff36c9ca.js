"use strict";(self.rspackChunkdbgext=self.rspackChunkdbgext||[]).push([[266],{706(e,t,a){var o=a(601),r=a.n(o),n=a(314),d=(a.n(n))()(r());d.push([e.id,`.dbgext-console {
  --line: 1px solid var(--jp-border-color2, #ddd);
  border: var(--line);
  border-radius: 4px;
  color: var(--jp-content-font-color1, inherit);
  font: 12px/1.5 var(--jp-code-font-family, ui-monospace, monospace);
  min-width: 0;
}
.dbgext-console button, .dbgext-console input, .dbgext-console textarea { background: none; border: none; color: inherit; font: inherit; }
.dbgext-console button:enabled { cursor: pointer; }
.dbgext-toolbar {
  align-items: center;
  background: var(--jp-layout-color2, #eee);
  display: flex;
  flex-wrap: wrap;
  font-family: var(--jp-ui-font-family, sans-serif);
  gap: 4px;
  padding: 4px 8px;
}
.dbgext-console .dbgext-toolbar button, .dbgext-console .dbgext-rank {
  background: var(--jp-layout-color1, #fff);
  border: var(--line);
  border-radius: 3px;
  padding: 1px 8px;
}
.dbgext-toolbar button:disabled { opacity: 0.45; }
.dbgext-rank { width: 6em; }
.dbgext-mode { font-weight: 600; margin: 0 4px 0 8px; }
.dbgext-toolbar .dbgext-age { margin-right: auto; }
.dbgext-console div.dbgext-halt { margin: 4px 8px; }
.dbgext-problem { color: var(--jp-error-color1, #c00); }
.dbgext-warning:not(:empty), .dbgext-queued:not(:empty) { background: #e69f0033; padding: 3px 8px; }
.dbgext-panes { border-bottom: var(--line); display: flex; height: 200px; }
.dbgext-panes.dbgext-of-group { height: 260px; }
.dbgext-console:has(.dbgext-of-group) .dbgext-transcript { max-height: 280px; }
.dbgext-sets:not(:empty) { border-bottom: var(--line); display: flex; flex-wrap: wrap; gap: 0 12px; max-height: 64px; overflow: auto; padding: 2px 4px; }
.dbgext-console .dbgext-widen { color: var(--jp-content-link-color, #0072b2); margin-left: auto; }
.dbgext-tag { background: #0072b2; border-radius: 3px; color: #fff; padding: 0 4px; }
.dbgext-tag.dbgext-unfocused { background: #767676; }
.dbgext-tags { display: inline-flex; gap: 2px; min-width: 5.5em; padding-left: 4px; }
.dbgext-of-group .dbgext-gutter { width: 4em; }
.dbgext-marked { background: #0072b21a; }
.dbgext-differing { background: #e69f0022; display: flex; gap: 8px; margin-bottom: 2px; min-width: max-content; }
.dbgext-values { display: flex; flex-direction: column; gap: 1px; }
.dbgext-source { flex: 3; min-width: 0; overflow: auto; position: relative; white-space: pre; }
.dbgext-side { border-left: var(--line); display: flex; flex: 2; flex-direction: column; min-width: 0; }
.dbgext-stack { border-bottom: var(--line); flex: none; max-height: 42%; overflow: auto; position: relative; }
.dbgext-stack button { display: block; overflow: hidden; text-align: left; text-overflow: ellipsis; white-space: pre; width: 100%; }
.dbgext-locals { flex: 1; overflow: auto; padding: 2px 6px; white-space: pre; }
.dbgext-console .dbgext-library, .dbgext-console .dbgext-gutter, .dbgext-hints { color: var(--jp-ui-font-color2, #777); }
.dbgext-gutter { padding: 0 10px 0 0; text-align: right; width: 5em; }
.dbgext-console .dbgext-breakpoint .dbgext-gutter { color: #d55e00; font-weight: 700; }
.dbgext-line { min-width: max-content; }
.dbgext-console .dbgext-current { background: #0072b233; }
.dbgext-console .dbgext-transcript { font: inherit; margin: 0; max-height: 200px; overflow: auto; overflow-wrap: anywhere; padding: 4px 8px; white-space: pre-wrap; }
.dbgext-prompt { white-space: pre; border-top: var(--line); display: flex; gap: 6px; padding: 4px 8px; }
.dbgext-input { flex: 1; min-width: 0; padding: 0 2px; resize: none; }
.dbgext-hints:not(:empty) { padding: 0 8px 4px; }
`,""]),a.d(t,{},{A:d})},64(e,t,a){var o=a(601),r=a.n(o),n=a(314),d=(a.n(n))()(r());d.push([e.id,`.dbgext-age { color: var(--jp-ui-font-color2, #666); font-family: var(--jp-ui-font-family, sans-serif); font-variant-numeric: tabular-nums; font-weight: 400; white-space: nowrap; }
.dbgext-halt:not([hidden]) {
  align-items: baseline;
  border: 1px dashed var(--jp-ui-font-color2, #666);
  border-radius: 3px;
  color: var(--jp-content-font-color1, inherit);
  display: flex;
  flex-wrap: wrap;
  font: 600 13px/1.5 var(--jp-ui-font-family, sans-serif);
  gap: 4px 10px;
  margin: 6px 0;
  padding: 4px 10px;
}
div.dbgext-halt > button {
  background: var(--jp-layout-color1, #fff);
  border: 1px solid var(--jp-border-color1, #bbb);
  border-radius: 3px;
  color: inherit;
  cursor: pointer;
  font: inherit;
  font-weight: 400;
  padding: 1px 8px;
}
/* A view marks the parts that hold data. Those in which colour is evidence keep a trace of it. */
[data-live="false"] [data-fades] { filter: grayscale(1); opacity: 0.8; }
[data-live="false"] [data-fades="partly"] { filter: grayscale(0.6); }
[data-live="false"] [data-fades] [data-fades] { filter: none; opacity: 1; }
[data-live="false"] [data-fades] .banner { background: #8882; border-color: #888; }
`,""]),a.d(t,{},{A:d})},141(e,t,a){var o=a(601),r=a.n(o),n=a(314),d=(a.n(n))()(r());d.push([e.id,`:root { --dbgext-click-hint: inline; }
.dbgext-rank-card {
  background: var(--jp-layout-color1, Canvas);
  border: 1px solid #888;
  border-radius: 4px;
  box-shadow: 0 2px 12px #0005;
  color: var(--jp-content-font-color1, CanvasText);
  font: 13px/1.5 var(--jp-ui-font-family, system-ui, sans-serif);
  margin: 0;
  max-width: min(720px, 90vw);
  padding: 8px 12px;
}
.dbgext-rank-card pre { font: 12px/1.5 var(--jp-code-font-family, monospace); margin: 6px 0; max-height: 240px; overflow: auto; }
.dbgext-rank-card button {
  background: none;
  border: 1px solid #888;
  border-radius: 3px;
  color: inherit;
  cursor: pointer;
  font: inherit;
  margin-right: 6px;
  padding: 1px 8px;
}
`,""]),a.d(t,{},{A:d})},646(e,t,a){var o=a(601),r=a.n(o),n=a(314),d=a.n(n),i=a(706),p=a(64),l=a(141),s=d()(r());s.i(i.A),s.i(p.A),s.i(l.A),s.push([e.id,`.dbgext-panel {
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
  min-width: var(--jp-sidebar-min-width);
  overflow: hidden auto;
  overflow-wrap: anywhere;
}
.dbgext-panel h2 {
  font-size: var(--jp-ui-font-size0);
  letter-spacing: 1px;
  margin: 0;
  text-transform: uppercase;
}
.dbgext-panel header {
  align-items: baseline;
  display: flex;
  font-size: var(--jp-ui-font-size0);
  justify-content: space-between;
  padding: 10px 12px;
}
.dbgext-panel div.dbgext-halt {
  margin: 0 12px 8px;
}
/* With no job to grey out, the panel's own notice gives the reason. */
.dbgext-panel[data-explained] :is(.dbgext-halt, .dbgext-age) {
  display: none;
}
.dbgext-panel :is([data-state="ended"], [data-state="lost"]) .dbgext-ranks {
  filter: grayscale(1);
  opacity: 0.8;
}
.dbgext-panel section,
.dbgext-notice {
  border-top: var(--jp-border-width) solid var(--jp-border-color2);
  margin: 0;
  padding: 8px 12px;
}
.dbgext-panel h3 {
  align-items: baseline;
  display: flex;
  flex-wrap: wrap;
  font-size: inherit;
  gap: 0 8px;
  justify-content: space-between;
  margin: 0;
}
.dbgext-panel h4 {
  font-size: var(--jp-ui-font-size0);
  margin: 8px 0 2px;
}
.dbgext-panel p {
  line-height: 1.4;
  margin: 6px 0;
}
.dbgext-quiet {
  color: var(--jp-ui-font-color2);
  font-weight: 400;
}
.dbgext-summary {
  background: color-mix(in srgb, var(--dbgext-state, #888) 14%, transparent);
  border-left: 4px solid var(--dbgext-state, #888);
  padding: 4px 6px;
}
.dbgext-panel :is([data-state="hung"], [data-state="diverged"]),
.dbgext-panel :is([data-outcome="hung"], [data-outcome="failed"], [data-outcome="diverged"]) {
  --dbgext-state: #d55e00;
}
.dbgext-panel :is([data-state="slow"], [data-state="paused"]) {
  --dbgext-state: #e69f00;
}
.dbgext-panel :is([data-state="healthy"], [data-outcome="finished"]) {
  --dbgext-state: #009e73;
}
.dbgext-panel[data-live="false"] section[data-state] {
  --dbgext-state: #888;
}
.dbgext-actions {
  display: flex;
  flex-wrap: wrap;
  gap: 4px;
  margin: 4px 0;
}
.dbgext-row,
.dbgext-status,
.dbgext-actions button {
  background: none;
  border: none;
  color: inherit;
  cursor: pointer;
  font: inherit;
}
.dbgext-actions button {
  border: var(--jp-border-width) solid var(--jp-border-color1);
  border-radius: 3px;
  padding: 2px 6px;
}
.dbgext-row {
  align-items: baseline;
  display: flex;
  flex-wrap: wrap;
  gap: 0 6px;
  padding: 3px 0;
  text-align: left;
  width: 100%;
}
.dbgext-row:hover,
.dbgext-row[aria-expanded="true"],
.dbgext-actions button:hover {
  background: var(--jp-layout-color2);
}
.dbgext-row b {
  font-weight: 600;
  max-width: calc(100% - 24px);
}
.dbgext-row span {
  font-size: var(--jp-ui-font-size0);
}
.dbgext-row i {
  background: #009e7366;
  border-radius: 3px;
  flex: none;
  font: 10px / 16px var(--jp-code-font-family);
  text-align: center;
  width: 16px;
}
.dbgext-row i:empty::before {
  content: "\\a0";
}
.dbgext-row[data-role="waiting"] i {
  background: #0072b244;
}
.dbgext-row[data-role="paused"] i {
  background: #e69f0066;
}
.dbgext-row[data-role="down"] i {
  background: #8886;
}
.dbgext-row[data-role="suspect"] i {
  background: #d55e0055;
}
.dbgext-row[data-role="culprit"] i {
  background: #c05000;
  color: #fff;
}
.dbgext-status {
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
  padding: 0 6px;
  white-space: nowrap;
}
.dbgext-status:is([data-state="hung"], [data-state="diverged"]) {
  background: #c05000;
  color: #fff;
}
.dbgext-status[data-state="paused"] {
  background: #e69f0066;
}
.dbgext-status[data-state="not live"] {
  color: var(--jp-ui-font-color2);
}
.dbgext-status:not([data-age=""])::after {
  content: " \xb7 " attr(data-age);
  font-variant-numeric: tabular-nums;
}

.dbgext-watch > .dbgext-age {
  float: right;
  margin-left: 12px;
}
.dbgext-watch td.whole:first-child {
  white-space: nowrap;
}
.dbgext-output[data-ended] :is(.dbgext-bar, .dbgext-toolbar, [role="tablist"]) :is(button, input) {
  opacity: 0.45;
  pointer-events: none;
}

.dbgext-console-tab {
  background: var(--jp-layout-color1);
}
.dbgext-console-tab .dbgext-console {
  border: none;
  display: flex;
  flex-direction: column;
  height: 100%;
}
.dbgext-console-tab .dbgext-panes {
  flex: 3 1 0;
  min-height: 0;
}
.dbgext-console-tab .dbgext-console .dbgext-transcript {
  flex: 2 1 0;
  max-height: none;
  min-height: 0;
}
`,""]),a.d(t,{},{A:s})},314(e){e.exports=function(e){var t=[];return t.toString=function(){return this.map(function(t){var a="",o=void 0!==t[5];return t[4]&&(a+="@supports (".concat(t[4],") {")),t[2]&&(a+="@media ".concat(t[2]," {")),o&&(a+="@layer".concat(t[5].length>0?" ".concat(t[5]):""," {")),a+=e(t),o&&(a+="}"),t[2]&&(a+="}"),t[4]&&(a+="}"),a}).join("")},t.i=function(e,a,o,r,n){"string"==typeof e&&(e=[[null,e,void 0]]);var d={};if(o)for(var i=0;i<this.length;i++){var p=this[i][0];null!=p&&(d[p]=!0)}for(var l=0;l<e.length;l++){var s=[].concat(e[l]);o&&d[s[0]]||(void 0!==n&&(void 0===s[5]||(s[1]="@layer".concat(s[5].length>0?" ".concat(s[5]):""," {").concat(s[1],"}")),s[5]=n),a&&(s[2]&&(s[1]="@media ".concat(s[2]," {").concat(s[1],"}")),s[2]=a),r&&(s[4]?(s[1]="@supports (".concat(s[4],") {").concat(s[1],"}"),s[4]=r):s[4]="".concat(r)),t.push(s))}},t}},601(e){e.exports=function(e){return e[1]}},665(e,t,a){a.r(t);var o=a(72),r=a.n(o),n=a(825),d=a.n(n),i=a(659),p=a.n(i),l=a(56),s=a.n(l),x=a(540),g=a.n(x),c=a(113),b=a.n(c),u=a(646),f={};f.styleTagTransform=b(),f.setAttributes=s(),f.insert=p().bind(null,"head"),f.domAPI=d(),f.insertStyleElement=g(),r()(u.A,f);let h=u.A&&u.A.locals?u.A.locals:void 0;a.d(t,{},{default:h})},72(e){var t=[];function a(e){for(var a=-1,o=0;o<t.length;o++)if(t[o].identifier===e){a=o;break}return a}function o(e,o){for(var r={},n=[],d=0;d<e.length;d++){var i=e[d],p=o.base?i[0]+o.base:i[0],l=r[p]||0,s="".concat(p," ").concat(l);r[p]=l+1;var x=a(s),g={css:i[1],media:i[2],sourceMap:i[3],supports:i[4],layer:i[5]};if(-1!==x)t[x].references++,t[x].updater(g);else{var c=function(e,t){var a=t.domAPI(t);return a.update(e),function(t){t?(t.css!==e.css||t.media!==e.media||t.sourceMap!==e.sourceMap||t.supports!==e.supports||t.layer!==e.layer)&&a.update(e=t):a.remove()}}(g,o);o.byIndex=d,t.splice(d,0,{identifier:s,updater:c,references:1})}n.push(s)}return n}e.exports=function(e,r){var n=o(e=e||[],r=r||{});return function(e){e=e||[];for(var d=0;d<n.length;d++){var i=a(n[d]);t[i].references--}for(var p=o(e,r),l=0;l<n.length;l++){var s=a(n[l]);0===t[s].references&&(t[s].updater(),t.splice(s,1))}n=p}}},659(e){var t={};e.exports=function(e,a){var o=function(e){if(void 0===t[e]){var a=document.querySelector(e);if(window.HTMLIFrameElement&&a instanceof window.HTMLIFrameElement)try{a=a.contentDocument.head}catch(e){a=null}t[e]=a}return t[e]}(e);if(!o)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");o.appendChild(a)}},540(e){e.exports=function(e){var t=document.createElement("style");return e.setAttributes(t,e.attributes),e.insert(t,e.options),t}},56(e,t,a){e.exports=function(e){var t=a.nc;t&&e.setAttribute("nonce",t)}},825(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var t=e.insertStyleElement(e);return{update:function(a){var o,r,n;o="",a.supports&&(o+="@supports (".concat(a.supports,") {")),a.media&&(o+="@media ".concat(a.media," {")),(r=void 0!==a.layer)&&(o+="@layer".concat(a.layer.length>0?" ".concat(a.layer):""," {")),o+=a.css,r&&(o+="}"),a.media&&(o+="}"),a.supports&&(o+="}"),(n=a.sourceMap)&&"u">typeof btoa&&(o+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(n))))," */")),e.styleTagTransform(o,t,e.options)},remove:function(){var e;null===(e=t).parentNode||e.parentNode.removeChild(e)}}}},113(e){e.exports=function(e,t){if(t.styleSheet)t.styleSheet.cssText=e;else{for(;t.firstChild;)t.removeChild(t.firstChild);t.appendChild(document.createTextNode(e))}}}}]);