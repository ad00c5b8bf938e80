import { setUpChat } from "./chat.js";
import { setUpCompletion } from "./completion.js";
import { connect } from "./connection.js";
import { setUpInspector } from "./inspector.js";
import { setUpSettings } from "./settings.js";
import { setUpTabs } from "./tabs.js";

setUpTabs();
setUpSettings();
setUpInspector();
setUpChat();
setUpCompletion("completion");
setUpCompletion("infill");
connect();
